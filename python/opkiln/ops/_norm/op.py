"""Registers the norms' forward and backward passes as `torch.ops.opkiln` ops, with autograd."""

import math
from typing import Any

import torch
from torch import Tensor

from opkiln._core import custom_op
from opkiln._core.checks import new_like
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import AnyTensor, TensorSpec
from opkiln.ops._norm import kernels


def _statistics_shape(input: AnyTensor, dims: int) -> tuple[int, int]:
    """Each row saves its mean and its reciprocal standard deviation."""
    return math.prod(input.shape[:-dims]) if input.numel() else 0, 2


def plan_forward(
    plan: Plan,
    input: TensorSpec,
    residual: TensorSpec | None,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    dims: int,
    eps: float,
    is_centered: bool,
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[TensorSpec | None, ...]:
    output, sum, statistics = plan.new_like(input, dtype), residual and plan.new_like(input), None
    if plan.needs_backward:
        statistics = plan.new(_statistics_shape(input, dims), torch.float32)
    width, operands = math.prod(input.shape[-dims:]), (input, residual, weight, bias)
    written = output, sum, statistics
    kernels.normalize(
        plan, width, eps, is_centered, *operands, *written, weight_offset=weight_offset
    )
    return output, sum or plan.absent(input.dtype), statistics


def _fake(
    input: Tensor,
    residual: Tensor | None,
    weight: object,
    bias: object,
    dims: int,
    eps: float,
    is_centered: bool,
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        input.new_empty(input.shape, dtype=dtype),
        input.new_empty(0) if residual is None else new_like(input),
        input.new_empty(_statistics_shape(input, dims), dtype=torch.float32),
    )


def _fake_gradients(input: Tensor, dims: int, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    weight, dtypes = arguments[2], arguments[5:7]
    shape = input.shape[-dims:] if weight is None else weight.shape
    weight_grad, bias_grad = (input.new_empty(shape if each else 0, dtype=each) for each in dtypes)
    return new_like(input), weight_grad, bias_grad


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    input, residual, weight, bias, dims, _, is_centered, ctx.weight_offset, _ = inputs
    _, sum, statistics = output
    ctx.save_for_backward(input if residual is None else sum, weight, statistics)
    ctx.options = residual is not None, dims, is_centered, None if bias is None else bias.dtype
    ctx.mark_non_differentiable(*output[1 if residual is None else 2 :])
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, output_grad: Tensor | None, sum_grad: Tensor | None, _: object
) -> tuple[Tensor | None, ...]:
    input, weight, statistics = ctx.saved_tensors
    has_residual, dims, is_centered, bias_dtype = ctx.options
    grad, weight_grad, bias_grad = sum_grad if has_residual else None, None, None
    wants_weight, wants_bias = ctx.needs_input_grad[2], ctx.needs_input_grad[3]
    if output_grad is not None:
        dtypes = weight.dtype if wants_weight else None, bias_dtype if wants_bias else None
        others = weight, statistics, is_centered, *dtypes, ctx.weight_offset
        grad, weight_grad, bias_grad = BACKWARD(input, dims, output_grad, grad, *others)
    affine_grads = weight_grad if wants_weight else None, bias_grad if wants_bias else None
    return grad, grad if has_residual else None, *affine_grads, *[None] * 5


FORWARD = custom_op.define(
    "norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, int dims, float eps, "
    "bool is_centered, float weight_offset=0.0, ScalarType? dtype=None) "
    "-> (Tensor, Tensor, Tensor)",
    plan_forward,
    _fake,
    _backward,
    _setup_context,
)
BACKWARD = custom_op.define(
    "norm_backward(Tensor input, int dims, Tensor output_grad, Tensor? sum_grad, Tensor? weight, "
    "Tensor statistics, bool is_centered, ScalarType? weight_grad_dtype, "
    "ScalarType? bias_grad_dtype, float weight_offset=0.0) "
    "-> (Tensor, Tensor, Tensor)",
    kernels.backward,
    _fake_gradients,
)
