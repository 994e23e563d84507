"""Softmax along any dimension: the checks, the launches of kernels/softmax, and autograd."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln._core import checks, custom_op, scalars
from opkiln._core.checks import new_like
from opkiln._core.dtypes import DTYPES
from opkiln._core.plan import Plan
from opkiln._core.planning import checked_once
from opkiln._core.row_kernels import RowKernels
from opkiln._core.tensor_spec import AnyTensor, TensorSpec

_SOFTMAX = RowKernels("softmax", "softmax")
_SOFTMAX_BACKWARD = RowKernels("softmax", "softmax_backward")


def _rows_and_width(tensor: TensorSpec) -> tuple[int, int]:
    return math.prod(tensor.shape[:-1]), tensor.shape[-1]


def _forward(plan: Plan, input: TensorSpec) -> object:
    if plan.gpu is None:
        return plan.call(lambda x: x.softmax(-1).contiguous(), input)
    output = plan.new_like(input)
    _SOFTMAX.launch(plan, *_rows_and_width(input), input=input, output=output)
    return output


def _gradients_with_torch(output: Tensor, output_grad: Tensor) -> Tensor:
    y, dy = output.float(), output_grad.float()
    return new_like(output).copy_(y * (dy - (y * dy).sum(-1, keepdim=True)))


def _gradients(plan: Plan, output: TensorSpec, output_grad: TensorSpec) -> object:
    if plan.gpu is None:
        return plan.call(_gradients_with_torch, output, output_grad)
    input_grad = plan.new_like(output)
    _SOFTMAX_BACKWARD.launch(
        plan,
        *_rows_and_width(output),
        output=output,
        output_grad=output_grad,
        input_grad=input_grad,
    )
    return input_grad


def softmax_in_place(plan: Plan, scores: TensorSpec) -> None:
    """Overwrites a contiguous tensor with the softmax of each row."""
    if plan.gpu is None:
        plan.call(lambda x: x.copy_(x.softmax(-1)), scores)
    else:
        _SOFTMAX.launch(plan, *_rows_and_width(scores), input=scores, output=scores)


def softmax_backward_in_place(plan: Plan, output: TensorSpec, output_grad: TensorSpec) -> None:
    """Overwrites softmax's contiguous output with the gradient of its input."""
    if plan.gpu is None:
        plan.call(lambda y, dy: y.copy_(_gradients_with_torch(y, dy)), output, output_grad)
    else:
        operands = {"output": output, "output_grad": output_grad, "input_grad": output}
        _SOFTMAX_BACKWARD.launch(plan, *_rows_and_width(output), **operands)


def _setup_context(ctx: Any, inputs: object, output: Tensor) -> None:
    ctx.save_for_backward(output)


def _backward(ctx: Any, output_grad: Tensor) -> Tensor:
    return _BACKWARD(*ctx.saved_tensors, output_grad)


_FORWARD: Callable[..., Tensor] = custom_op.define(
    "softmax(Tensor input) -> Tensor", _forward, backward=_backward, setup_context=_setup_context
)
_BACKWARD: Callable[..., Tensor] = custom_op.define(
    "softmax_backward(Tensor output, Tensor output_grad) -> Tensor",
    _gradients,
)


@checked_once
def _check(input: AnyTensor, dim: int | None, dtype: torch.dtype | None) -> int | None:
    """Returns the dimension, or None if it is the last."""
    dim = None if dim is None else scalars.integer("dim", dim)
    checks.check("input", input, DTYPES if dtype is None else None)
    if dtype is not None:
        checks.check_dtype(dtype)
    rank = input.dim()
    if dim is None:
        dim = 0 if rank in (0, 1, 3) else 1
    if not -(rank or 1) <= dim < (rank or 1):
        raise IndexError(f"dim must be one of input's {rank} dimensions, not {dim}.")
    return None if rank and dim in (-1, rank - 1) else dim


@custom_op.planned_whole
def _softmax(input: Tensor, dim: int | None, dtype: torch.dtype | None) -> Tensor:
    dim = _check(input, dim, dtype)
    if dtype is not None:
        input = input if dtype == input.dtype else input.to(dtype)
    elif custom_op.is_widened_by_autocast(input):
        input = input.float()
    if dim is None:
        return _FORWARD(input)
    if input.dim() == 0:
        return _FORWARD(input.view(1)).view(())
    return _FORWARD(input.movedim(dim, -1)).movedim(-1, dim).contiguous()


def softmax(input: Tensor, dim: int | None = None, *, dtype: torch.dtype | None = None) -> Tensor:
    """Applies softmax along one dimension, like `torch.nn.functional.softmax`.

        output = exp(input - max(input)) / sum(exp(input - max(input)))

    As in torch, a row that is -inf throughout gives NaN.

    Args:
        input: A tensor of any shape in float32, float16 or bfloat16. If `dtype` is given, `input`
            may have any dtype that converts to it.
        dim: The dimension along which the results add up to 1. Any but the last costs a copy each
            way. None chooses as torch does: 0 if `input` has zero, one or three dimensions, and
            otherwise 1.
        dtype: `torch.float32`, `torch.float16` or `torch.bfloat16`, to convert `input` to first.
            None converts nothing.

    Returns:
        A tensor with the shape of `input`, in `dtype` if that is given. Otherwise it has `input`'s
        dtype, or float32 under autocast on a GPU.

    Raises:
        TypeError: `input` is not a tensor, `dim` is not an integer, or `dtype` (or without it,
            `input`'s dtype) is not one of the three.
        IndexError: `dim` is not a dimension of `input`.
    """
    return _softmax(input, dim, dtype)
