"""RMSNorm and LayerNorm, as functions that torch can differentiate and compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln._core import checks, custom_op, scalars
from opkiln._core.planning import checked_once
from opkiln._core.tensor_spec import AnyTensor
from opkiln.ops._norm.op import FORWARD

_FLOAT32_EPS = 2.0**-23


@checked_once
def _check(
    input: AnyTensor,
    residual: AnyTensor | None,
    normalized_shape: int | Sequence[int],
    weight: AnyTensor | None,
    bias: AnyTensor | None,
    eps: float,
    is_centered: bool,
    weight_offset: float,
    dtype: torch.dtype | None,
) -> tuple[int, float, bool, float]:
    """Returns how many dimensions are normalized, and the options that follow that in the op."""
    shape, eps = scalars.sizes("normalized_shape", normalized_shape), scalars.real("eps", eps)
    checks.check("input", input)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(
            f"normalized_shape must be the last sizes of input's shape {tuple(input.shape)}, not "
            f"{shape}."
        )
    checks.check_shape("residual", residual, input.shape, "like input")
    if weight is not None:
        checks.check("weight", weight)
        if not is_centered and len(shape) + 1 == weight.dim() <= input.dim():
            by_head = input.shape[-weight.dim() :]
            checks.check_shape("weight", weight, by_head, f"for each head, or else {shape}")
        else:
            checks.check_shape("weight", weight, shape, "which is normalized_shape")
    checks.check_shape("bias", bias, shape, "which is normalized_shape")
    if not 0 <= eps < 1e38:
        raise ValueError(f"eps must be a finite number that is not negative, not {eps}.")
    if not -1e38 < (weight_offset := scalars.real("weight_offset", weight_offset)) < 1e38:
        raise ValueError(f"weight_offset must be a finite number, not {weight_offset}.")
    if dtype is not None:
        checks.check_dtype(dtype)
    return len(shape), eps, bool(is_centered), weight_offset


@custom_op.planned_whole
def _normalize(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    is_centered: bool,
    weight_offset: float,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Any]:
    """Returns the output and the sum. `is_centered` means LayerNorm."""
    options = _check(
        input, residual, normalized_shape, weight, bias, eps, is_centered, weight_offset, dtype
    )
    if residual is not None and residual.dtype != input.dtype:
        common = torch.promote_types(input.dtype, residual.dtype)
        input, residual = input.to(common), residual.to(common)
    if dtype is None and custom_op.is_widened_by_autocast(input):
        total = input if residual is None else input + residual  # It stays as narrow as torch's.
        return FORWARD(total.float(), None, weight, bias, *options, None)[0], total
    output, sum, _ = FORWARD(input, residual, weight, bias, *options, dtype)
    return output, sum


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Applies RMSNorm over the last dimensions, like `torch.nn.functional.rms_norm`.

        output = input / sqrt(mean(input^2) + eps) * (weight + weight_offset)

    Args:
        input: `[..., *normalized_shape]` in float32, float16 or bfloat16.
        normalized_shape: The sizes of the last dimensions of `input`, which are normalized
            together. An int stands for one dimension.
        weight: A float tensor of shape `normalized_shape`, or None for ones. Its dtype may differ
            from `input`'s. For an `input` of `[..., heads, *normalized_shape]`, it may also be
            `[heads, *normalized_shape]`, which gives each head weights of its own.
        eps: Added to the mean square. None stands for float32's machine epsilon, 2^-23, whatever
            the dtype of `input`.
        weight_offset: Added to `weight` in float32, if there is one. Gemma's norms add 1.
        dtype: The dtype of the output, under autocast too. None stands for the one described below.

    Returns:
        A tensor with the shape and dtype of `input`. Under autocast on a GPU it is float32.

    Raises:
        TypeError: A tensor argument is not a float32, float16 or bfloat16 tensor, a size is not an
            integer, or `eps` is not a number.
        ValueError: `normalized_shape` is empty or is not the end of `input`'s shape, `weight` has
            another shape or device than described, or `eps` is negative, NaN or at least 1e38.
    """
    eps = _FLOAT32_EPS if eps is None else eps
    return _normalize(
        input, None, normalized_shape, weight, None, eps, False, weight_offset, dtype
    )[0]


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Applies LayerNorm over the last dimensions, like `torch.nn.functional.layer_norm`.

        variance = mean((input - mean(input))^2)
        output = (input - mean(input)) / sqrt(variance + eps) * weight + bias

    Args:
        input: `[..., *normalized_shape]` in float32, float16 or bfloat16.
        normalized_shape: The sizes of the last dimensions of `input`, which are normalized
            together. An int stands for one dimension.
        weight: A float tensor of shape `normalized_shape`, or None for ones. Its dtype may differ
            from `input`'s.
        bias: A float tensor of shape `normalized_shape`, or None for zeros. Its dtype may differ
            from `input`'s.
        eps: Added to the variance.
        dtype: The dtype of the output, under autocast too. None stands for the one described below.

    Returns:
        A tensor with the shape and dtype of `input`. Under autocast on a GPU it is float32.

    Raises:
        TypeError: A tensor argument is not a float32, float16 or bfloat16 tensor, a size is not an
            integer, or `eps` is not a number.
        ValueError: `normalized_shape` is empty or is not the end of `input`'s shape, `weight` or
            `bias` has another shape or device than described, or `eps` is negative, NaN or at least
            1e38.
    """
    return _normalize(input, None, normalized_shape, weight, bias, eps, True, 0.0, dtype)[0]


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Adds a residual and applies RMSNorm to the sum, as a pre-norm transformer block does.

        sum = input + residual
        output = sum / sqrt(mean(sum^2) + eps) * (weight + weight_offset)

    The sum is rounded to its dtype before it is normalized. Neither argument is written, and
    gradients flow back through both results.

    Args:
        input: `[..., *normalized_shape]` in float32, float16 or bfloat16.
        residual: A float tensor with the shape of `input`.
        normalized_shape: The sizes of the last dimensions of `input`, which are normalized
            together. An int stands for one dimension.
        weight: A float tensor of shape `normalized_shape`, or None for ones. Its dtype may differ
            from `input`'s. For an `input` of `[..., heads, *normalized_shape]`, it may also be
            `[heads, *normalized_shape]`, which gives each head weights of its own.
        eps: Added to the mean square. None stands for float32's machine epsilon, 2^-23, whatever
            the dtype of `input`.
        weight_offset: Added to `weight` in float32, if there is one. Gemma's norms add 1.
        dtype: The dtype of the output, under autocast too. None stands for the one described below.

    Returns:
        `(output, sum)`, both with the shape of `input`. They have the dtype that `input` and
        `residual` share, or float32 if those differ. Under autocast on a GPU, `output` is float32
        and `sum` keeps its dtype.

    Raises:
        TypeError: A tensor argument is not a float32, float16 or bfloat16 tensor, a size is not an
            integer, or `eps` is not a number.
        ValueError: `normalized_shape` is empty or is not the end of `input`'s shape, `residual` or
            `weight` has another shape or device than described, or `eps` is negative, NaN or at
            least 1e38.
    """
    checks.check("residual", residual)
    eps = _FLOAT32_EPS if eps is None else eps
    return _normalize(
        input, residual, normalized_shape, weight, None, eps, False, weight_offset, dtype
    )


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Adds a residual and applies LayerNorm to the sum, as a pre-norm transformer block does.

        sum = input + residual
        variance = mean((sum - mean(sum))^2)
        output = (sum - mean(sum)) / sqrt(variance + eps) * weight + bias

    The sum is rounded to its dtype before it is normalized. Neither argument is written, and
    gradients flow back through both results.

    Args:
        input: `[..., *normalized_shape]` in float32, float16 or bfloat16.
        residual: A float tensor with the shape of `input`.
        normalized_shape: The sizes of the last dimensions of `input`, which are normalized
            together. An int stands for one dimension.
        weight: A float tensor of shape `normalized_shape`, or None for ones. Its dtype may differ
            from `input`'s.
        bias: A float tensor of shape `normalized_shape`, or None for zeros. Its dtype may differ
            from `input`'s.
        eps: Added to the variance.
        dtype: The dtype of the output, under autocast too. None stands for the one described below.

    Returns:
        `(output, sum)`, both with the shape of `input`. They have the dtype that `input` and
        `residual` share, or float32 if those differ. Under autocast on a GPU, `output` is float32
        and `sum` keeps its dtype.

    Raises:
        TypeError: A tensor argument is not a float32, float16 or bfloat16 tensor, a size is not an
            integer, or `eps` is not a number.
        ValueError: `normalized_shape` is empty or is not the end of `input`'s shape, `residual`,
            `weight` or `bias` has another shape or device than described, or `eps` is negative, NaN
            or at least 1e38.
    """
    checks.check("residual", residual)
    return _normalize(input, residual, normalized_shape, weight, bias, eps, True, 0.0, dtype)
