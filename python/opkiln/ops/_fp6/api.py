"""Weight-only FP6 matmul (W6A16), with autograd. The scales are float32 bits, held as int32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln._core import checks, custom_op
from opkiln._core.dtypes import DTYPE_NAMES, ceil_div
from opkiln._core.plan import Plan
from opkiln._core.planning import checked_once
from opkiln._core.tensor_spec import AnyTensor, TensorSpec
from opkiln.ops._fp6 import packing

# The fused kernel decodes the weights again for every 16 tokens. With more tokens than this, the
# weights are decoded once, for torch's matmul.
_MOST_FUSED_TOKENS = 64


def _check_packed(codes: TensorSpec, scales: TensorSpec, features: int) -> None:
    for name, tensor in (("codes", codes), ("scales", scales)):
        checks.check(name, tensor, [torch.int32])
    if scales.dim() != 1 or codes.shape != packing.codes_shape(scales.size(0), features):
        raise ValueError(
            f"codes {codes.shape} and scales {scales.shape} are not those of a layer with "
            f"{features} input features."
        )


def _weights(plan: Plan, codes: TensorSpec, scales: TensorSpec, width: int) -> dict[str, object]:
    """Returns the kernels' `Weights`. `width` is the number of features, padded."""
    words = plan.aligned(plan.dense(codes).view(codes.numel()))
    scales, channels = plan.dense(scales), scales.size(0)
    return {"codes": words, "scales": scales, "channels": channels, "features": width}


def _padded(features: int) -> int:
    return features + -features % checks.ALIGNMENT


def _decode_with_torch(codes: Tensor, scales: Tensor, weight: Tensor) -> None:
    weight.copy_(packing.unpack(codes, scales.view(torch.float32), weight.size(1)))


def _decode(
    plan: Plan, codes: TensorSpec, scales: TensorSpec, features: int, dtype: torch.dtype
) -> TensorSpec:
    _check_packed(codes, scales, features)
    channels, width = scales.size(0), _padded(features)
    if plan.gpu is None or dtype not in DTYPE_NAMES:
        weight = plan.new((channels, features), dtype)
        plan.call(_decode_with_torch, codes, plan.dense(scales), weight)
        return weight
    kernel = plan.kernel("fp6", f"fp6_decode_{DTYPE_NAMES[dtype]}")
    weight, panels = plan.new((channels, width), dtype), codes.size(0) * codes.size(1)
    plan.launch(kernel, panels, weights=_weights(plan, codes, scales, width), output=weight)
    if width == features:
        return weight
    return plan.copy(plan.new((channels, features), dtype), weight.narrow(1, 0, features))


def _fake(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return input.new_empty((*input.shape[:-1], scales.shape[0]))


def _forward(
    plan: Plan, input: TensorSpec, codes: TensorSpec, scales: TensorSpec, bias: TensorSpec | None
) -> TensorSpec:
    features = input.size(-1)
    plan.lead_with(codes)
    _check_packed(codes, scales, features)
    checks.check_shape("bias", bias, scales.shape, "like scales")
    name = f"fp6_linear_{checks.dtype_name('input', input)}" if plan.gpu else None
    rows, bias = plan.as_rows(input, features), bias and plan.dense(bias, input.dtype)
    tokens, channels, width = rows.size(0), scales.size(0), _padded(features)
    output = plan.new((*input.shape[:-1], channels), input.dtype)
    if name is None or not 0 < tokens <= _MOST_FUSED_TOKENS:
        factors = rows, _decode(plan, codes, scales, features, input.dtype).t()
        product = output.view(tokens, channels)
        if bias is None:
            plan.call(torch.mm, *factors, out=product)
        else:
            plan.call(torch.addmm, bias, *factors, out=product)
        return output

    if width != features:
        rows, unpadded = plan.zeros((tokens, width), input.dtype), rows
        plan.copy(rows.narrow(1, 0, features), unpadded)
    kernel, rows = plan.kernel("fp6", name), plan.aligned(rows)
    plan.launch(
        kernel,
        codes.size(0) * ceil_div(tokens, kernel.geometry["tokens_in_block"]),
        weights=_weights(plan, codes, scales, width),
        input=rows,
        input_stride=rows.stride(0),
        tokens=tokens,
        bias=bias,
        output=output,
    )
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
