"""Which calls of torch's attention `opkiln.sdpa.enable()` takes, and what it leaves as it was."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend

import opkiln.sdpa
from opkiln import _code_objects
from opkiln.ops import _flash
from opkiln.sdpa._call import Call
from tests.sdpa.problems import TORCHS, assert_right, inputs

pytestmark = pytest.mark.usefixtures("enabled")
leaves_it = pytest.mark.launches_nothing
LEAD = "opkiln: leaving some attention to torch: "


@pytest.fixture
def ours(monkeypatch):
    spy = mock.Mock(wraps=_flash.scaled_dot_product_attention)
    monkeypatch.setattr(_flash, "scaled_dot_product_attention", spy)
    return spy


def attend(*args, **kwargs):
    return functional.scaled_dot_product_attention(*args, **kwargs)


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.5}], ids=str)
def test_a_call_on_the_math_path_is_served_in_silence(gpu, ours, capsys, options):
    both = (functools.partial(each, **options) for each in (attend, TORCHS))
    assert_right(*both, inputs(gpu.on_gpu))
    assert (ours.call_count, capsys.readouterr().err) == (1, "")


def test_a_learned_bias_and_arguments_by_name(gpu, ours):
    def by_name(query, key, value, bias):
        return attend(value=value, key=key, query=query, attn_mask=bias)

    bias = gpu.on_gpu(torch.randn(4, 12, 12).half()).requires_grad_()
    assert_right(by_name, TORCHS, [*inputs(gpu.on_gpu), bias])
    assert ours.call_count == 1


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch has no enable_gqa")
def test_grouped_heads(gpu, ours):
    both = (functools.partial(each, enable_gqa=True) for each in (attend, TORCHS))
    assert_right(*both, inputs(gpu.on_gpu, key_heads=2))
    assert ours.call_count == 1


def test_dropout_is_served(gpu, ours):
    query, key, value = inputs(gpu.on_gpu)
    assert not torch.equal(*(attend(query, key, value, None, 0.5) for _ in range(2)))
    assert ours.call_count == 2


def test_float32_is_served_under_autocast(gpu, ours):
    tensors = [each.float() for each in inputs(gpu.on_gpu)]
    assert_right(torch.autocast(gpu.device.type, torch.float16)(attend), TORCHS, tensors)
    assert ours.call_count == 1


def test_torchs_own_layer_is_served(gpu, ours):
    layer = torch.nn.MultiheadAttention(16, 2, bias=False, batch_first=True).half()
    exact, layer = copy.deepcopy(layer).double(), layer.to(gpu.device)
    tokens = torch.randn(2, 9, 16).half()
    output, _ = layer(*[gpu.on_gpu(tokens)] * 3, need_weights=False)
    expected, _ = exact(*[tokens.double()] * 3)
    torch.testing.assert_close(output.cpu().double(), expected, rtol=0, atol=2e-3)
    assert ours.call_count == 1


def test_a_causal_bias_still_means_what_it_did(gpu, ours):
    from torch.nn.attention.bias import causal_upper_left

    bias, causal = causal_upper_left(12, 12), functools.partial(TORCHS, is_causal=True)
    for function in (attend, TORCHS):
        assert_right(functools.partial(function, attn_mask=bias), causal, inputs(gpu.on_gpu))
    assert ours.call_count == 2


def test_a_gradient_penalty_gets_torchs_second_derivatives(gpu, ours, capsys):
    def gradient(function, tokens):
        output = function(tokens, tokens, 2 * tokens, is_causal=True)
        return torch.autograd.grad(output.sum(), tokens, create_graph=True)[0]

    tokens = inputs(gpu.on_gpu)[0]
    served, torchs = (gradient(each, tokens) for each in (attend, TORCHS))
    torch.testing.assert_close(served, torchs, rtol=2e-3, atol=2e-2)
    second = (torch.autograd.grad(each, tokens, tokens.detach())[0] for each in (served, torchs))
    torch.testing.assert_close(*second, rtol=2e-3, atol=2e-2)
    assert ours.call_count == 1
    assert capsys.readouterr().err == f"{LEAD}opkiln's kernels have no second derivatives.\n"


@leaves_it
def test_a_fused_kernel_of_torchs_keeps_its_call(gpu, ours, monkeypatch, capsys):
    # The card under test may have none.
    monkeypatch.setattr(
        torch, "_fused_sdp_choice", lambda *_, **__: int(SDPBackend.FLASH_ATTENTION)
    )
    tensors = inputs(gpu.on_gpu)
    assert torch.equal(attend(*tensors), TORCHS(*tensors))
    assert (ours.call_count, capsys.readouterr().err) == (0, "")


@leaves_it
def test_the_cpu_is_left_to_torch_in_silence(gpu, ours, capsys):
    tensors = inputs(gpu.on_host)
    assert torch.equal(attend(*tensors), TORCHS(*tensors))
    assert (ours.call_count, capsys.readouterr().err) == (0, "")


@leaves_it
def test_autocast_does_not_write_out_an_expanded_mask(gpu):
    query, key, value = inputs(gpu.on_gpu)
    row = gpu.on_gpu(torch.zeros(key.size(-2)))
    mask = row.expand(*query.shape[:-1], -1)
    with torch.autocast(query.device.type, torch.bfloat16):
        narrowed = Call(query, key, value, mask).after_autocast().attn_mask
    assert (narrowed.shape, narrowed.dtype) == (mask.shape, torch.bfloat16)
    assert narrowed.untyped_storage().nbytes() == 2 * len(row)


class Tagged(torch.Tensor):
    pass


@leaves_it
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda each: each.float(), "must be float16 or bfloat16"),
        (lambda each: each.double(), "must be float16 or bfloat16"),
        (lambda each: each.repeat(1, 1, 1, 17), "from 1 to 256"),
        (lambda each: each.as_subclass(Tagged), "of a subclass"),
    ],
    ids=["float32", "float64", "large heads", "subclass"],
)
def test_what_the_kernels_cannot_do_is_torchs_and_is_said_once(gpu, capsys, change, reason):
    tensors = [*map(change, inputs(gpu.on_gpu))]
    for _ in range(2):
        assert torch.equal(attend(*tensors), TORCHS(*tensors))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(LEAD)
    assert reason in line


@leaves_it
def test_a_card_that_the_wheel_lacks_is_torchs(gpu, monkeypatch, capsys):
    manifest = copy.deepcopy(_code_objects.manifest())
    manifest.families["attention"].clear()
    monkeypatch.setattr(_code_objects, "manifest", lambda: manifest)
    tensors = inputs(gpu.on_gpu)
    assert torch.equal(attend(*tensors), TORCHS(*tensors))
    assert "Build a wheel that has them" in capsys.readouterr().err


@leaves_it
def test_torch_func_still_works(gpu, capsys):
    tensors = tuple(each.detach() for each in inputs(gpu.on_gpu))
    results = [torch.func.jvp(each, tensors, tensors)[1] for each in (attend, TORCHS)]
    assert torch.equal(*results)
    assert torch.equal(torch.vmap(attend)(*tensors), torch.vmap(TORCHS)(*tensors))
    assert capsys.readouterr().err.count("torch.func") == 1


class Layer(torch.nn.Module):
    def forward(self, query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


@leaves_it
@pytest.mark.parametrize(
    "capture",
    [
        lambda layer, tensors: torch.jit.script(layer),
        lambda layer, tensors: torch.jit.trace(layer, tensors, check_trace=False),
        lambda layer, tensors: torch.fx.symbolic_trace(layer),
        pytest.param(
            lambda layer, tensors: torch.export.export(layer, tensors).module(),
            marks=pytest.mark.skipif(
                not hasattr(torch.compiler, "is_exporting"), reason="torch cannot tell an export"
            ),
        ),
    ],
    ids=["script", "trace", "fx", "export"],
)
def test_a_captured_model_needs_no_opkiln(gpu, capture):
    tensors = tuple(each.detach() for each in inputs(gpu.on_gpu))
    captured = capture(Layer(), tensors)
    assert "scaled_dot_product_attention" in captured.code
    assert "opkiln" not in captured.code
    assert torch.equal(captured(*tensors), TORCHS(*tensors, is_causal=True))


@leaves_it
def test_a_wrong_call_gets_torchs_error(gpu):
    query, key, value = inputs(gpu.on_gpu)
    for args, kwargs in [
        ((query, key), {}),
        ((query, key, value), {"causal": True}),
        ((query, key, None), {}),
        ((query, key[..., :8], value), {}),
        ((query, key, value.float()), {}),
        ((query, key, value), {"dropout_p": "0.1"}),
    ]:
        with pytest.raises((TypeError, RuntimeError)) as expected:
            TORCHS(*args, **kwargs)
        with pytest.raises(expected.type) as raised:
            attend(*args, **kwargs)
        assert str(raised.value).replace(" (position 5)", "") == str(expected.value)


@leaves_it
def test_disable_undoes_any_number_of_enables(gpu, ours):
    opkiln.sdpa.enable()
    imported_by_name = functional.scaled_dot_product_attention
    for _ in range(2):
        opkiln.sdpa.disable()
        assert functional.scaled_dot_product_attention is TORCHS
    imported_by_name(*inputs(gpu.on_gpu))
    assert ours.call_count == 0


def test_another_librarys_wrapper_outlasts_disable(gpu, ours):
    theirs = mock.Mock(wraps=functional.scaled_dot_product_attention)
    with mock.patch.object(functional, "scaled_dot_product_attention", theirs):
        for switch in (opkiln.sdpa.disable, opkiln.sdpa.enable):
            switch()
            attend(*inputs(gpu.on_gpu))
    assert (theirs.call_count, ours.call_count) == (2, 1)
