"""The activations with a bias or a gate."""

import functools
import math

import pytest
import torch
from torch.nn import functional

from opkiln import ops
from opkiln.ops import _activation
from tests.support import tensors
from tests.support.tensors import DTYPES, check_both_ways

FUNCTIONS = {
    "identity": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
GATES = {
    "silu": ops.swiglu,
    "gelu": ops.geglu,
    "gelu_tanh": functools.partial(ops.geglu, approximate="tanh"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_bias_on_random_shapes_strides_and_dtypes(put, name):
    for shape, dtype, layouts in tensors.random_cases(12, seed=len(name)):
        # In sixteenths, so that the sum is exact, and ReLU's step falls in one place for all.
        inputs = [(torch.randint(-64, 64, each) / 16).to(dtype) for each in (shape, shape[-1:])]
        check_both_ways(
            put,
            lambda x, bias: ops.bias_activation(x, bias, name),
            lambda x, bias: FUNCTIONS[name](x + bias),
            inputs,
            layouts,
        )


@pytest.mark.parametrize("name", GATES)
def test_a_gate_on_random_shapes_strides_and_dtypes(put, name):
    for shape, dtype, layouts in tensors.random_cases(12, seed=len(name)):
        inputs = [(2 * torch.randn(shape)).to(dtype) for _ in range(2)]
        check_both_ways(put, GATES[name], lambda g, up: FUNCTIONS[name](g) * up, inputs, layouts)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_whole_curve(gpu, name, dtype):
    x = torch.linspace(-12, 12, 20_000).to(dtype)
    check_both_ways(gpu.on_gpu, lambda x: ops.bias_activation(x, None, name), FUNCTIONS[name], [x])


def test_gelus_tail_keeps_its_digits(gpu):
    x = torch.linspace(-12, 0, 1000)
    exact = x.double() * torch.special.erfc(-x.double() / 2**0.5) / 2
    actual = ops.bias_activation(gpu.on_gpu(x), None, "gelu").cpu()
    torch.testing.assert_close(actual.double(), exact, rtol=2e-5, atol=0)


@pytest.mark.parametrize("name", list(FUNCTIONS)[1:])
def test_extremes(gpu, name):
    x = torch.tensor([math.inf, 3e38, 1e-40, 0.0, -3e38, math.nan])
    tiny = 1e-40 if name == "relu" else 5e-41
    expected = torch.tensor([math.inf, 3e38, tiny, 0.0, 0.0, math.nan])
    actual = ops.bias_activation(gpu.on_gpu(x), None, name).cpu()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0, equal_nan=True)


def test_gradients_that_are_infinite_or_have_no_memory(put):
    x = put(torch.tensor([-1.0, 4.0])).requires_grad_()
    ops.bias_activation(x, None, "relu").sqrt().sum().backward()
    ops.bias_activation(x, None, "gelu").sgn().sum().backward()
    assert x.grad.tolist() == [0, 0.25]


def test_the_halves_of_one_tensor_are_gated_where_they_are(gpu):
    both = gpu.on_gpu(torch.randn(2, 3, 128).bfloat16())
    gate, up = both.chunk(2, dim=-1)
    torch.testing.assert_close(ops.swiglu(gate, up), functional.silu(gate) * up)
    tensors.assert_launched(gpu, "gate_bfloat16")


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 12), (torch.float16, 8)], ids=str)
@pytest.mark.parametrize("rows", [9000, 8200])  # The last chunk of 8,200 leaves some warps no row.
def test_the_gradient_of_a_bias_under_many_rows(gpu, dtype, width, rows):
    inputs = [torch.randint(-4, 4, each).to(dtype) for each in ((rows, width), (width,))]
    check_both_ways(gpu.on_gpu, lambda *xs: ops.bias_activation(*xs, "identity"), torch.add, inputs)


def test_a_float32_bias_leaves_the_dtype_alone_and_a_gate_promotes(put):
    x, bias = put(torch.ones(2, 8).half()), put(torch.ones(8)).requires_grad_()
    output = ops.bias_activation(x, bias, "relu")
    output.sum().backward()
    assert (output.dtype, bias.grad.tolist()) == (torch.float16, [2.0] * 8)
    assert ops.swiglu(x, x.bfloat16()).dtype == torch.float32


@pytest.mark.launches_nothing
@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty(gpu, shape):
    x, bias = (gpu.on_gpu(torch.ones(each)).requires_grad_() for each in (shape, shape[1:]))
    output = ops.swiglu(ops.bias_activation(x, bias, "gelu"), x)
    output.sum().backward()
    assert output.shape == x.grad.shape == shape
    assert bias.grad.tolist() == [0] * shape[1]


@pytest.mark.launches_nothing
def test_bad_arguments(gpu):
    x = gpu.on_gpu(torch.ones(3, 8))
    for call, error, message in [
        (lambda: ops.bias_activation(x, None, "tanh"), ValueError, "one of identity, relu"),
        (lambda: ops.bias_activation(x, x, "relu"), ValueError, r"bias must have the shape \(8,\)"),
        (lambda: ops.bias_activation(x[0, 0], x[0, 0], "relu"), ValueError, "a scalar has none"),
        (lambda: ops.swiglu(x, x[0]), ValueError, "up must have the shape"),
        (lambda: ops.geglu(x, x, "fast"), ValueError, "approximate must be"),
        (lambda: ops.swiglu(x, gpu.on_host(x)), ValueError, "up must be on GPU 0 like gate"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("width", [64, 61])
@pytest.mark.parametrize("name", ["relu", "silu", "gelu", "gelu_tanh"])
def test_the_lean_gate_finds_up_again_even_where_the_gate_is_zero_or_far_out(gpu, name, width):
    def reference(gate, up):
        if name == "gelu_tanh":
            return functional.gelu(gate, approximate="tanh") * up
        return getattr(functional, name)(gate) * up

    gate, up, grad = (3 * torch.randn(3, 5, width)).bfloat16()
    gate[0, :8] = torch.tensor([0.0, -0.0, 1e-38, -1e-30, -9.0, -14.0, -80.0, -200.0])
    up[1, :8] = 0
    leaves = [gpu.on_gpu(each).requires_grad_() for each in (gate, up)]
    output = _activation.lean_gated(*leaves, name)
    assert [each.data_ptr() for each in output.grad_fn.saved_tensors] == [
        leaves[0].data_ptr(),
        output.data_ptr(),
    ]
    exact = [each.double().requires_grad_() for each in (gate, up)]
    expected = reference(*exact)
    torch.testing.assert_close(
        [
            it.double().cpu()
            for it in (output, *torch.autograd.grad(output, leaves, gpu.on_gpu(grad)))
        ],
        [expected, *torch.autograd.grad(expected, exact, grad.double())],
        rtol=2**-7,
        atol=1e-4,
    )
