"""gfx90a's matrix cores take subnormals for zero. Its float16 errors may be twice gfx942's."""

import pytest
import torch

from opkiln import ops
from tests.mock_device.session import mock_gpus
from tests.support import attention

RESULTS = ["output", "query_grad", "key_grad", "value_grad", "mask_grad", "pair_grad"]


def evoformer(query, key, value, mask_bias, pair_bias):
    return ops.evoformer_attention(query, key, value, mask_bias=mask_bias, pair_bias=pair_bias)


def random(queries, keys, size):
    """Returns the five inputs and the output's gradient, for one head."""
    torch.manual_seed(0)
    shapes = [(1, 1, length, 1, size) for length in (queries, keys, keys)]
    shapes += [(1, 1, 1, 1, keys), (1, 1, 1, queries, keys)]
    return [torch.randn(shape) for shape in shapes], torch.randn(shapes[0])


def results_on(architecture, inputs, grad):
    with mock_gpus(architecture, machine_code=True) as machine:
        results = attention.with_gradients(evoformer, [x.half() for x in inputs], grad.half())
    assert machine.launches
    return dict(zip(RESULTS, (each.detach() for each in results), strict=True))


def compare(inputs, grad, view=lambda result: result):
    """Holds each result's error to twice gfx942's, in the part of it that `view` gives."""
    ours, theirs = (results_on(each, inputs, grad) for each in ("gfx90a", "gfx942"))
    doubles = [each.half().double() for each in inputs]
    references = attention.with_gradients(attention.plain_evoformer, doubles, grad.half())
    errors = {}
    for name, reference in zip(RESULTS, references, strict=True):
        exact = view(reference.detach())
        errors[name] = [
            ((view(each[name]) - exact).norm() / exact.norm()).item() for each in (ours, theirs)
        ]
        print(f"{name}: {errors[name][0]:.3%} on gfx90a, {errors[name][1]:.3%} on gfx942")
    # No comparison with NaN or infinity holds, so an overflow on either chip fails too.
    assert [name for name, (a, b) in errors.items() if not a <= 2 * b < 1] == []


@pytest.mark.parametrize(
    ("length", "size"), [(70, 16), (70, 32), (70, 64), (70, 128), (384, 32), (4096, 32)]
)
def test_small_output_gradients(length, size):
    inputs, grad = random(length, length, size)
    compare(inputs, 0.001 * grad)


def test_the_small_weights_of_long_rows():
    compare(*random(64, 4096, 32))


def test_many_tiny_weights_beside_a_large_one():
    """The first key draws most of the attention and has a value of zero, as a sink does."""
    inputs, grad = random(16, 4096, 32)
    inputs[2][:, :, 0], inputs[3][..., 0] = 0, 12
    compare(inputs, 100 * grad)


@pytest.mark.parametrize("size", [32, 64, 128])
def test_output_gradients_near_the_largest_float16(size):
    inputs, grad = random(70, 70, size)
    inputs[2] /= 16  # The results then fit in float16.
    grad *= 5e3
    grad[0, 0, :, 0].diagonal()[::3] = 6e4
    compare(inputs, grad)


@pytest.mark.parametrize("largest", [63.97, 64])
def test_either_side_of_the_largest_element_that_can_be_scaled_up(largest):
    inputs, grad = random(70, 70, 32)
    inputs[2][..., 5], grad[..., 30] = largest, -largest
    compare(inputs, grad)


@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_small_rows_between_large_ones(size):
    """Even queries see only even keys, so the large rows do not hide the small rows' errors."""
    inputs, grad = random(70, 70, size)
    inputs[4][..., ::2, 1::2] = inputs[4][..., 1::2, ::2] = -torch.inf
    grad[:, :, ::2] *= 0.001
    grad[:, :, 1::2] *= 100
    compare(inputs, grad, lambda x: x[..., ::2] if x.size(2) == 1 else x[:, :, ::2])


@pytest.mark.parametrize("which", range(3), ids=["query", "key", "value"])
def test_an_input_that_is_mostly_subnormal(which):
    inputs, grad = random(70, 70, 32)
    inputs[which] *= 5e-5
    compare(inputs, 100 * grad)


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_a_loss_scaler_still_sees_an_overflow(poison):
    inputs, grad = random(20, 20, 32)
    grad[0, 0, 3, 0, 7] = poison
    ours, theirs = (results_on(each, inputs, grad) for each in ("gfx90a", "gfx942"))
    for name in RESULTS[1:]:
        assert not ours[name].isfinite().all()
        assert torch.equal(ours[name].isfinite(), theirs[name].isfinite())
