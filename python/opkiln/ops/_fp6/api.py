"""Weight-only FP6 matmul (W6A16), with autograd. The scales are float32 bits, held as int32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln._core import checks, custom_op
from opkiln._core.plan import Plan
from opkiln._core.planning import checked_once
from opkiln._core.tensor_spec import AnyTensor, TensorSpec
from opkiln.ops._fp6 import kernels, packing


def _weights(plan: Plan, codes: TensorSpec, scales: TensorSpec, features: int) -> kernels.Weights:
    for name, tensor in (("codes", codes), ("scales", scales)):
        checks.check(name, tensor, [torch.int32])
    if scales.dim() != 1 or codes.shape != packing.codes_shape(scales.size(0), features):
        raise ValueError(
            f"codes {codes.shape} and scales {scales.shape} are not those of a layer with "
            f"{features} input features."
        )
    plane = packing.PLANE_BYTES // codes.itemsize
    panels = plan.aligned(plan.dense(codes).view(*codes.shape[:2], 3 * plane))
    planes = panels.narrow(2, 0, plane), panels.narrow(2, plane, 2 * plane)
    return kernels.Weights(*planes, plan.dense(scales), features)


def _decode(
    plan: Plan, codes: TensorSpec, scales: TensorSpec, features: int, dtype: torch.dtype
) -> TensorSpec:
    return kernels.decode(plan, _weights(plan, codes, scales, features), dtype)


def _fake(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return input.new_empty((*input.shape[:-1], scales.shape[0]))


def _forward(
    plan: Plan, input: TensorSpec, codes: TensorSpec, scales: TensorSpec, bias: TensorSpec | None
) -> TensorSpec:
    plan.lead_with(codes)
    weights = _weights(plan, codes, scales, input.size(-1))
    checks.check_shape("bias", bias, scales.shape, "like scales")
    output = plan.new((*input.shape[:-1], weights.channels), input.dtype)
    kernels.multiply(plan, input, weights, bias, output)
    return output


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.features = inputs[0].shape[-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd sums the bias's gradient over the tokens."""
    input_grad = None
    if ctx.needs_input_grad[0]:
        input_grad = grad @ decode(*ctx.saved_tensors, ctx.features, grad.dtype)
    return input_grad, None, None, grad if ctx.needs_input_grad[3] else None


decode: Callable[..., Tensor] = custom_op.define(
    "fp6_decode(Tensor codes, Tensor scales, SymInt features, ScalarType dtype) -> Tensor",
    _decode,
    lambda codes, scales, features, dtype: codes.new_empty(
        (scales.shape[0], features), dtype=dtype
    ),
)
_FORWARD: Callable[..., Tensor] = custom_op.define(
    "fp6_linear(Tensor input, Tensor codes, Tensor scales, Tensor? bias) -> Tensor",
    _forward,
    _fake,
    _backward,
    _setup_context,
)


@checked_once
def _check_input(input: AnyTensor, features: int) -> None:
    checks.check("input", input)
    if input.dim() == 0 or input.shape[-1] != features:
        raise ValueError(f"input must have the shape (..., {features}), not {tuple(input.shape)}.")


@custom_op.planned_whole
def linear(
    input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, features: int
) -> Tensor:
    """Returns `input @ weight^T + bias`, for the weight that `codes` and `scales` hold."""
    _check_input(input, features)
    return _FORWARD(custom_op.narrowed_by_autocast(input), codes, scales, bias)
