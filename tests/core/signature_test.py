"""A call that is like an earlier one skips the checks, so "like" must leave nothing out."""

import fractions
import functools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from opkiln import _native, _placement, ops
from opkiln._core import checks, custom_op, planning, tensor_reader
from opkiln.deepspeed._ops import inference_core_ops, quantizer
from opkiln.ops._activation import activate
from tests.support.gpus import MockGpu
from tests.support.tensors import LAYOUTS, laid_out


@pytest.fixture(autouse=True)
def _nothing_known():
    planning.forget()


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


@pytest.mark.parametrize("wants_gradients", [False, True])
def test_new_lengths_need_no_new_plans(gpu, wants_gradients):
    def step(tokens):
        x, weight = (gpu.on_gpu(torch.randn(shape)) for shape in ((2, tokens, 16), (16,)))
        x, weight = (each.requires_grad_(wants_gradients) for each in (x, weight))
        normed, total = ops.add_rms_norm(x, x, 16, weight)
        output = ops.softmax(ops.swiglu(ops.bias_activation(normed, weight, "gelu"), total), -1)
        if wants_gradients:
            output.backward(torch.ones_like(output))

    for tokens in (2, 500):  # A row group is part of a warp for the one, and a block for the other.
        step(tokens)
    plans = planning.count_plans()
    for tokens in range(3, 500, 31):
        step(tokens)
    assert planning.count_plans() == plans


def test_options_that_are_equal_in_python_are_told_apart():
    calls = []

    @planning.checked_once
    def describe(option):
        calls.append(option)
        return option

    options = [True, 1, 1.0, "1", (1,), [1], ((1,),), 0.0, -0.0, None, torch.float16, 2**70]
    for _ in range(2):
        assert [repr(describe(each)) for each in options] == [*map(repr, options)]
    assert len(calls) == len(options) - 2 + 1  # The floats share a plan, and 2^70 has none.


def test_an_object_that_may_change_is_read_at_every_call(gpu):
    x, eps = gpu.on_gpu(torch.ones(1, 8)), torch.tensor(0.0)
    assert ops.rms_norm(x, 8, eps=eps)[0, 0] == 1
    assert ops.rms_norm(x, 8, eps=eps.fill_(3))[0, 0] == 0.5
    shape = [8]
    ops.rms_norm(x, shape)
    shape[0] = 7
    with pytest.raises(ValueError, match="normalized_shape must be the last sizes"):
        ops.rms_norm(x, shape)


def test_without_torchs_c_functions_tensors_are_read_in_python(gpu, monkeypatch):
    example, describe = torch.empty(0), tensor_reader.describe
    reader = _native.TensorReader(example, torch.nn.Parameter, describe, use_c_functions=False)
    monkeypatch.setattr(planning, "ENVIRONMENT", _native.Environment(reader, _placement, torch))

    @planning.planned
    def relu(plan, x):
        activate(plan, "relu", x, None, None, output := plan.new_like(x))
        return output

    for layout in LAYOUTS * 2:
        x = laid_out(gpu.on_gpu(torch.randn(3, 16)), layout)
        assert torch.equal(relu(x), x.relu())
        assert torch.equal(relu(torch._neg_view(x.half())), (-x.half()).relu())


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "bias_activation"])
@pytest.mark.parametrize("rows", [1, 8, 9])
def test_a_repeated_backward_pass_runs_none_of_our_python(gpu, name, rows):
    x, weight, _ = (each.bfloat16().requires_grad_() for each in new_inputs(gpu))
    x = x.repeat(3, 1)[:rows].detach().requires_grad_()
    arguments = (weight, "gelu") if name == "bias_activation" else (16, weight)
    files = []
    for _ in range(2):
        output, files[:] = getattr(ops, name)(x, *arguments), []
        sys.setprofile(lambda frame, *_: files.append(Path(frame.f_code.co_filename)))
        try:
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.grad(output, (x, weight), x)
        finally:
            sys.setprofile(None)
    assert files
    assert not any(path.is_relative_to(Path(ops.__file__).parents[1]) for path in files)
    if isinstance(gpu, MockGpu):  # Only a taller input takes a launch to sum the columns.
        assert len(gpu._machine.launches) == 2 * (2 if rows <= 8 else 3)


def test_a_call_that_no_plan_can_serve_is_tried_only_once(gpu):
    kinds = []

    @custom_op.planned_whole
    def widened(x):
        kinds.append(isinstance(x, torch.Tensor))
        return ops.softmax(x.float(), -1)

    x = gpu.on_gpu(torch.randn(3, 8).half())
    for _ in range(3):
        torch.testing.assert_close(widened(x), x.float().softmax(-1))
    assert kinds == [False, True, True, True]


@pytest.mark.parametrize("around", ["view", "second op"])
def test_autograd_misses_nothing_of_a_function_that_is_planned_whole(gpu, around):
    def function(softmax, x):
        return softmax(x.t(), -1) if around == "view" else softmax(softmax(x, -1), -1)

    ours = custom_op.planned_whole(functools.partial(function, ops.softmax))
    for _ in range(2):
        x, grad = (gpu.on_gpu(torch.randn(8, 8)).requires_grad_() for _ in range(2))
        torch.testing.assert_close(
            torch.autograd.grad(ours(x), x, grad),
            torch.autograd.grad(function(torch.softmax, x), x, grad),
        )


def test_a_float_that_changes_needs_no_new_plan(gpu):
    x, weight, bias = new_inputs(gpu)
    layer_norm(x, weight.requires_grad_(), bias, 0.5)
    plans = planning.count_plans()
    for eps in (0.0, 1e-12, np.float32(0.25), 7.5):
        layer_norm(x, weight, bias, eps)
    assert planning.count_plans() == plans
    for eps in (-1.0, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="eps must be a finite number"):
            layer_norm(x, weight, bias, eps)


@pytest.mark.parametrize("kind", [torch.tensor, np.array, np.float32, fractions.Fraction])
def test_a_planner_takes_whatever_stands_for_a_number(gpu, kind):
    x, output = gpu.on_gpu(torch.ones(2, 8)), gpu.on_gpu(torch.zeros(2, 8))
    for eps, expected in ((3, 0.5), (15, 0.25)):
        inference_core_ops.rms_norm(output, x, x[0], kind(eps))
        assert output.unique().tolist() == [expected]
    for groups in (2, 4):
        assert len(quantizer.quantize(x, kind(groups), kind(8), 0)[1]) == groups
    with pytest.raises(TypeError, match="groups must be an integer, not '4'"):
        quantizer.quantize(x, "4", 8, 0)
