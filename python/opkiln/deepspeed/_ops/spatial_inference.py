"""DeepSpeed's `spatial_inference` op: bias additions for images of [batch, channels, h, w]."""

from collections.abc import Callable

import torch
from torch import Tensor

from opkiln._core import checks
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops import _activation

__all__ = ["nhwc_bias_add", "nhwc_bias_add_add", "nhwc_bias_add_bias_add"]


def _channels_last(tensor: TensorSpec) -> TensorSpec:
    return tensor.permute(0, 2, 3, 1) if tensor.dim() == 4 else tensor


def _laid_out_like(input: Tensor, rows: Tensor) -> Tensor:
    return torch.empty_like(input).copy_(rows.permute(0, 3, 1, 2) if rows.dim() == 4 else rows)


def _plan_sum(
    plan: Plan,
    input: TensorSpec,
    bias: TensorSpec,
    other: TensorSpec | None,
    other_bias: TensorSpec | None,
) -> object:
    checks.check("input", input)
    checks.check("bias", bias)
    checks.check_shape("other", other, input.shape, "like input")
    rows = _channels_last(input)
    _activation.check_bias("bias", bias, rows)
    _activation.check_bias("other_bias", other_bias, rows)

    is_channels_last = rows.is_contiguous()
    if is_channels_last:
        written = _channels_last(
            output := plan.new_strided(input.shape, input.strides, input.dtype)
        )
    else:
        written = output = plan.new_like(rows)
    if other is None:
        _activation.activate(plan, "identity", rows, bias, None, written)
    else:
        # DeepSpeed's kernel, which takes only float16, rounds each biased term before their sum.
        # Where the two cancel, that shows beyond the tolerance that DeepSpeed holds the op to.
        rounds_terms = other_bias is not None and input.dtype == torch.float16
        others = _channels_last(other), other_bias
        _activation.biased_sum(plan, rows, bias, *others, written, rounds_terms)
    return output if is_channels_last else plan.call(_laid_out_like, input, output)


_add: Callable[..., Tensor] = planned(_plan_sum)


def nhwc_bias_add_bias_add(
    input: Tensor, bias: Tensor, other: Tensor | None, other_bias: Tensor | None
) -> Tensor:
    """Returns `input + bias + other + other_bias`, in the memory format of `input`."""
    return _add(input, bias, other, other_bias)


def nhwc_bias_add_add(input: Tensor, bias: Tensor, other: Tensor) -> Tensor:
    return _add(input, bias, other, None)


def nhwc_bias_add(input: Tensor, bias: Tensor) -> Tensor:
    return _add(input, bias, None, None)
