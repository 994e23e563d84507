"""Plans the activations on checked tensors: kernels/activation on a GPU, and torch elsewhere.

Every output is contiguous, and is allocated by the caller.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opkiln._core.plan import WIDEST_ACCESS, Plan
from opkiln._core.row_kernels import RowKernels, operand
from opkiln._core.tensor_spec import TensorSpec

# Kernels know a function by its position here, so the order is kernels/activation/arguments.h's.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": torch.clone,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_CODES = {name: code for code, name in enumerate(FUNCTIONS)}
_BACKWARD_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "identity": lambda grad, x: grad,
    "relu": lambda grad, x: grad.masked_fill(x <= 0, 0),
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


def _launch(plan: Plan, name: str, *, input: TensorSpec, **fields: Any) -> None:
    size, width = input.numel(), input.size(-1) if input.dim() else 1
    if not size:
        return
    # With nothing to tell its rows apart, a tensor is one long row, which leaves no lane idle.
    tensors = [each for each in (input, *fields.values()) if isinstance(each, TensorSpec)]
    has_bias = fields["bias"] or fields.get("other_bias")
    if not has_bias and all(each.is_contiguous() for each in tensors):
        width = size
    RowKernels("activation", name).launch(plan, size // width, width, input=input, **fields)


def _with_bias(input: Tensor, bias: Tensor | None) -> Tensor:
    return input.float() if bias is None else input.float() + bias


def activate(
    plan: Plan,
    function: str,
    input: TensorSpec,
    bias: TensorSpec | None,
    up: TensorSpec | None,
    output: TensorSpec,
) -> None:
    """Writes `function(input + bias)`, or `function(input) * up`."""

    def with_torch(input: Tensor, bias: Tensor | None, up: Tensor | None, output: Tensor) -> None:
        activated = FUNCTIONS[function](_with_bias(input, bias))
        output.copy_(activated if up is None else activated * up)

    if plan.gpu is None:
        plan.call(with_torch, input, bias, up, output)
    else:
        name = "activate" if up is None else "gate"
        _launch(plan, name, input=input, up=up, output=output, bias=bias, function=_CODES[function])


def lean_gate(plan: Plan, function: str, input: TensorSpec, up: TensorSpec) -> TensorSpec:
    """Returns `function(input) * up` on a GPU, such that `up` can be worked out from it."""
    output = plan.new_like(input)
    _launch(
        plan, "lean_gate", input=input, up=up, output=output, bias=None, function=_CODES[function]
    )
    return output


def lean_gate_backward(
    plan: Plan, function: str, input: TensorSpec, output: TensorSpec, output_grad: TensorSpec
) -> tuple[TensorSpec, TensorSpec]:
    grads = plan.new_like(input), plan.new_like(input)
    _launch(
        plan,
        "lean_gate_backward",
        input=input,
        up=output,
        output_grad=output_grad,
        input_grad=grads[0],
        up_grad=grads[1],
        bias=None,
        function=_CODES[function],
    )
    return grads


def gate_pairs(
    plan: Plan, function: str, input: TensorSpec, bias: TensorSpec | None, output: TensorSpec
) -> None:
    """With `y = input + bias`, writes `function(y[..., 0::2]) * y[..., 1::2]`."""

    def with_torch(input: Tensor, bias: Tensor | None, output: Tensor) -> None:
        pairs = _with_bias(input, bias)
        output.copy_(FUNCTIONS[function](pairs[..., 0::2]) * pairs[..., 1::2])

    if plan.gpu is None:
        plan.call(with_torch, input, bias, output)
    elif size := input.numel():
        width = size if bias is None and input.is_contiguous() else input.size(-1)
        halves = output.view(size // width, width // 2)
        RowKernels("activation", "gate_pairs").launch(
            plan,
            size // width,
            width,
            input=input,
            up=None,
            output=operand(halves),
            bias=bias,
            function=_CODES[function],
            streamed=output.dtype != input.dtype or output.low_bits() % WIDEST_ACCESS != 0,
        )


def _backward_with_torch(function: str, *tensors: Any) -> None:
    input, bias, up, output_grad, input_grad, up_grad = tensors
    x, grad = _with_bias(input, bias), output_grad.float()
    input_grad.copy_(_BACKWARD_FUNCTIONS[function](grad if up is None else grad * up, x))
    if up_grad is not None:
        up_grad.copy_(grad * FUNCTIONS[function](x))


def backward(
    plan: Plan,
    function: str,
    input: TensorSpec,
    bias: TensorSpec | None,
    up: TensorSpec | None,
    output_grad: TensorSpec,
    input_grad: TensorSpec,
    up_grad: TensorSpec | None,
) -> None:
    """Writes `input_grad` and `up_grad`, the gradients of `activate`."""
    if plan.gpu is None:
        plan.call(_backward_with_torch, function, input, bias, up, output_grad, input_grad, up_grad)
        return
    _launch(
        plan,
        "activate_backward",
        input=input,
        up=up,
        output_grad=output_grad,
        input_grad=input_grad,
        up_grad=up_grad,
        bias=bias,
        function=_CODES[function],
    )


def backward_down(
    plan: Plan,
    function: str,
    input: TensorSpec,
    bias: TensorSpec,
    output_grad: TensorSpec,
    input_grad: TensorSpec,
    bias_grad: TensorSpec,
) -> None:
    """Writes both gradients in one launch, in which each thread goes down all the rows."""
    width = bias.numel()
    if input.numel() % width or output_grad.numel() != input.numel():
        raise ValueError(
            f"input {input.shape}, bias {bias.shape} and output_grad {output_grad.shape} do not "
            "agree; has one changed since it was saved or traced?"
        )
    matrices = {"input": input, "output_grad": output_grad, "input_grad": input_grad}
    RowKernels("activation", "activate_backward_down").launch(
        plan,
        1,
        width,
        **{name: operand(plan.as_rows(each, width)) for name, each in matrices.items()},
        bias=bias,
        bias_grad=bias_grad,
        row_count=input.numel() // width,
        function=_CODES[function],
    )


def _biased_sum_with_torch(rounds_terms: bool, *tensors: Any) -> None:
    input, bias, other, other_bias, output = tensors
    first, second = _with_bias(input, bias), _with_bias(other, other_bias)
    output.copy_(first.half() + second.half() if rounds_terms else first + second)


def biased_sum(
    plan: Plan,
    input: TensorSpec,
    bias: TensorSpec | None,
    other: TensorSpec,
    other_bias: TensorSpec | None,
    output: TensorSpec,
    rounds_terms: bool = False,
) -> None:
    """Writes `(input + bias) + (other + other_bias)`, and can round each bracket to float16."""
    if plan.gpu is None:
        plan.call(_biased_sum_with_torch, rounds_terms, input, bias, other, other_bias, output)
        return
    _launch(
        plan,
        "biased_sum",
        input=input,
        other=other,
        output=output,
        bias=bias,
        other_bias=other_bias,
        rounds_terms=rounds_terms,
    )
