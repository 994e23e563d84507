"""FP6Linear against float64. This runs on each family of matrix instructions."""

import copy

import pytest
import torch
from torch.nn import functional

from opkiln._core import planning
from opkiln.nn import FP6Linear
from opkiln.ops._fp6 import kernels
from tests.support import fp6
from tests.support.tensors import assert_accurate

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def test_every_code_at_every_place_of_a_panel(gpu, dtype):
    linear = fp6.exact_linear(65, 64, bias=False)
    linear.weight[:, :64] = fp6.VALUES[(torch.arange(64)[:, None] + 3 * torch.arange(64)) % 64]
    linear.weight[:, 64], weight = 28, linear.weight.data
    layer = FP6Linear.from_linear(linear.to(gpu.device))
    assert torch.equal(layer(gpu.on_gpu(torch.eye(64, 65).to(dtype))).cpu(), weight.t()[:64])
    assert torch.equal(layer.dequantize(dtype=dtype).cpu(), weight)


@pytest.mark.parametrize(
    ("tokens", "features", "channels"),
    [(1, 1, 1), (2, 3400, 17), (8, 1160, 200), (16, 64, 130), (21, 203, 70), (65, 203, 70)],
)
def test_any_shape_with_its_gradients(gpu, dtype, tokens, features, channels):
    linear = fp6.exact_linear(features, channels)
    x, grad = torch.randn(tokens, features).to(dtype), torch.randn(tokens, channels).to(dtype)

    def results(function, *leaves):
        output = function(*(each.requires_grad_() for each in leaves))
        return [output, *torch.autograd.grad(output, leaves, grad.to(output))]

    def reference(dtype):
        weight, leaves = linear.weight.to(dtype), [e.to(dtype, copy=True) for e in (x, linear.bias)]
        return results(lambda x, bias: functional.linear(x, weight, bias), *leaves)

    exact, torchs = reference(torch.float64), reference(dtype)
    layer = FP6Linear.from_linear(linear.to(gpu.device)).to(dtype)
    actual = results(lambda x, bias: layer(x), gpu.on_gpu(x), layer.bias)
    for three in zip(actual, exact, torchs, strict=True):
        assert_accurate(*three)


@pytest.mark.parametrize("row_bits", range(4))
def test_every_division_of_a_block_gives_the_exact_sums(gpu, dtype, row_bits, monkeypatch, request):
    planning.forget()
    request.addfinalizer(planning.forget)
    monkeypatch.setattr(
        kernels,
        "_choose_row_bits",
        lambda down, across, geometry, _: min(row_bits, geometry["most_rows"].bit_length() - 1),
    )
    linear, x = fp6.exact_linear(328, 520, bias=False), torch.randint(-4, 5, (9, 328)).to(dtype)
    expected = (x.double() @ linear.weight.double().t()).to(dtype)
    assert torch.equal(FP6Linear.from_linear(linear.to(gpu.device))(gpu.on_gpu(x)).cpu(), expected)


def test_an_infinity_stays_in_its_token_and_nothing_past_a_row_is_read(gpu, dtype):
    linear = torch.nn.Linear(72, 20, bias=False).requires_grad_(False)
    linear.weight.fill_(28 / 32)
    wider = torch.full((3, 136), torch.nan, dtype=dtype)
    wider[:, :72], wider[2, 71] = 1, torch.inf
    output = FP6Linear.from_linear(linear.to(gpu.device))(gpu.on_gpu(wider)[:, :72])
    assert output.tolist() == [[63] * 20, [63] * 20, [torch.inf] * 20]


def test_every_weight_meets_the_extremes_of_float16(gpu, dtype):
    """The weights reach most matrix units as subnormals, and here some of the inputs are too."""
    linear = fp6.exact_linear(64, 64, bias=False)
    linear.weight.data *= 2.0**-5
    layer = FP6Linear.from_linear(copy.deepcopy(linear).to(gpu.device))
    for size in (2.0**-24, 2.0**-15, 2.0**-14, 65504):
        x = (torch.eye(64) * size).to(dtype)
        expected = (x.double() @ linear.weight.double().t()).to(dtype)
        assert torch.equal(layer(gpu.on_gpu(x)).cpu(), expected)


def test_inputs_from_the_whole_range_of_the_dtype(gpu, dtype):
    linear, limits = fp6.exact_linear(64, 64, bias=False), torch.finfo(dtype)
    sizes = torch.tensor([limits.tiny * 2**11, 1, limits.max / 32])
    x = (torch.eye(3, 64) * sizes[:, None]).to(dtype)
    expected = (x.double() @ linear.weight.double().t()).to(dtype)
    assert torch.equal(FP6Linear.from_linear(linear.to(gpu.device))(gpu.on_gpu(x)).cpu(), expected)


@pytest.mark.parametrize("tokens", [2, 7, 16])
def test_small_inputs_stay_exact_before_and_after_large_ones(gpu, dtype, tokens):
    """Each channel reads one panel, and each warp takes several, of sizes up to 2^28 apart."""
    panels = 48
    linear = torch.nn.Linear(64 * panels, panels, bias=False).requires_grad_(False)
    places = 64 * torch.arange(panels) + torch.randint(64, (panels,))
    linear.weight.copy_(functional.one_hot(places, 64 * panels) * 28 / 16)
    exponents = torch.randint(-14, 15, (tokens, panels)).repeat_interleave(64, 1)
    if dtype == torch.bfloat16:
        exponents += torch.linspace(-110, 106, tokens).long()[:, None]
    x = ((1 + torch.rand(exponents.shape)) * 2.0**exponents).to(dtype)
    x *= 1 - 2 * torch.randint(2, x.shape)
    expected = (x.double() @ linear.weight.double().t()).to(dtype)
    assert torch.equal(FP6Linear.from_linear(linear.to(gpu.device))(gpu.on_gpu(x)).cpu(), expected)


def test_a_token_keeps_its_sums_while_another_outgrows_float16(gpu, dtype):
    """Scaled for an input of 1, an input of 16 is exactly the first that overflows."""
    linear = torch.nn.Linear(2048, 3, bias=False).requires_grad_(False)
    linear.weight.fill_(1.75)
    # The last panel is the first of a warp, which later takes the 16th.
    x = torch.zeros(2, 2048, dtype=dtype)
    x[0, -1], x[1, -1], x[1, 1022], x[1, 1023] = 2**14, -1, -15, 16
    output = FP6Linear.from_linear(linear.to(gpu.device))(gpu.on_gpu(x))
    assert output.tolist() == [[1.75 * 2**14] * 3, [0] * 3]


def test_the_word_that_wait_for_looks_for_is_like_any_other(gpu, dtype):
    """On NVIDIA's GPUs, the lanes that have loaded it signal a counter."""
    layer = FP6Linear.from_linear(fp6.exact_linear(2048, 64, bias=False).to(gpu.device))
    layer.codes.view(torch.int32).view(-1)[::3] = 0x5CA1AB1E
    x = torch.randint(-4, 5, (16, 2048)).to(dtype)
    expected = (x.double() @ layer.dequantize().cpu().double().t()).to(dtype)
    assert torch.equal(layer(gpu.on_gpu(x)).cpu(), expected)
