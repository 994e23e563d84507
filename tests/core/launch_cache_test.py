"""A call that is like an earlier one skips the checks, so "like" must leave nothing out."""

import pytest
import torch
from torch.nn import functional

from opkiln import ops
from opkiln._core import checks, launch_cache
from tests.support.tensors import LAYOUTS, laid_out


@pytest.fixture(autouse=True)
def _nothing_known():
    launch_cache.forget()


def layer_norm(x, weight, bias, eps=1e-5):
    actual = ops.layer_norm(x, 16, weight, bias, eps)
    expected = functional.layer_norm(x.float(), [16], weight.float(), bias.float(), eps)
    torch.testing.assert_close(actual, expected.to(x.dtype))
    return actual


def new_inputs(gpu):
    return [gpu.on_gpu(torch.randn(shape)) for shape in ((3, 16), (16,), (16,))]


def test_a_repeat_is_not_checked_again_and_uses_the_new_tensors(gpu, monkeypatch):
    first = layer_norm(*new_inputs(gpu))
    kept = first.clone()
    monkeypatch.setattr(checks, "check", None)
    layer_norm(*new_inputs(gpu))
    assert torch.equal(first, kept)


def test_one_tensor_in_two_places_teaches_nothing(gpu):
    x, weight, bias = new_inputs(gpu)
    for vectors in ((weight, weight), (weight, bias), (bias, bias), (bias, weight)):
        layer_norm(x, *vectors)


def test_whatever_differs_is_noticed(gpu):
    for _ in range(2):
        x, weight, bias = new_inputs(gpu)
        for layout in LAYOUTS:
            layer_norm(laid_out(x, layout), weight, bias)
            layer_norm(x, weight, laid_out(bias, layout))
        layer_norm(x[:2], weight, bias)
        layer_norm(x, weight, bias, eps=1.0)
        layer_norm(x.half(), weight, bias)
        layer_norm(torch._neg_view(x), weight, bias)
        with torch.autocast(gpu.device.type):
            assert ops.layer_norm(x.half(), 16, weight, bias).dtype == torch.float32
        assert layer_norm(x, weight.requires_grad_(), bias).requires_grad
        with torch.no_grad():
            assert not layer_norm(x, weight, bias).requires_grad

    with pytest.raises(ValueError, match="bias must be on GPU 0"):
        layer_norm(x, weight.detach(), gpu.on_host(bias))
    bias.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="bias has no memory"):
        layer_norm(x, weight.detach(), bias)


def test_work_around_the_launch_is_never_skipped(gpu):
    for _ in range(3):
        x, y = (gpu.on_gpu(torch.randn(8, 8)) for _ in range(2))
        torch.testing.assert_close(ops.softmax(x, 0), x.softmax(0))
        torch.testing.assert_close(ops.softmax(x.t(), 0), x.t().softmax(0))
        torch.testing.assert_close(
            ops.softmax(x.half(), 1, dtype=x.dtype), x.half().float().softmax(1)
        )
        torch.testing.assert_close(ops.swiglu(x, y.half()), functional.silu(x) * y.half())


def test_only_so_many_calls_are_cached(gpu, monkeypatch):
    monkeypatch.setattr(launch_cache, "_MAX_SIGNATURES", 3)
    for rows in range(1, 9):
        ops.softmax(gpu.on_gpu(torch.ones(rows, 8)), 1)
        assert 0 < len(launch_cache._known) <= 3
