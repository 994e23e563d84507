"""RMSNorm, alone or with the residual add before it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opkiln._core import routing
from opkiln._replacing.comparison import Stage
from opkiln._replacing.modules import shape_of
from opkiln.ops._norm import add_rms_norm, rms_norm, rms_norm_of_branch
from opkiln.transformers._patch import families
from opkiln.transformers._patch.serving import Forward, can_bypass, can_serve, is_recorded_eagerly
from opkiln.transformers._patch.trial import BATCH, TOKENS, Trial

WHAT = "RMSNorm"
# With fewer elements, the add that is saved takes the GPU less time than saving it takes the host.
_FEWEST_IN_BRANCH = 2**22


def methods(original: Any) -> dict[str, Forward]:
    is_gemma = families.family_of(original).is_gemma
    offset = float(is_gemma)

    def options(norm: Any, weight: Tensor, dtype: torch.dtype) -> tuple[float, torch.dtype]:
        if is_gemma:
            return norm.eps, dtype
        return norm.variance_epsilon, torch.promote_types(dtype, weight.dtype)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        weight = self.weight
        if len(args) != 1 or kwargs or not can_serve(args[0], weight):
            return original.forward(self, *args, **kwargs)
        (x,), (eps, dtype) = args, options(self, weight, args[0].dtype)
        # Gemma 3 normalizes a transposed view of the heads, which need not be copied.
        is_transposed = x.dim() == 4 and x.stride(1) < x.stride(2)
        x = x.transpose(1, 2) if is_transposed else x
        y = rms_norm(x, weight.shape, weight, eps, weight_offset=offset, dtype=dtype)
        return y.transpose(1, 2) if is_transposed else y

    def _of_sum(self: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor] | None:
        if not can_serve(x, residual, weight := self.weight) or x.dtype != residual.dtype:
            return None
        eps, dtype = options(self, weight, x.dtype)
        return add_rms_norm(
            x, residual, weight.shape, weight, eps, weight_offset=offset, dtype=dtype
        )

    def _of_branch(self: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
        if not can_serve(x, weight := self.weight):
            return None
        return rms_norm_of_branch(x, weight, *options(self, weight, x.dtype), offset)

    return {"forward": forward, "_of_sum": _of_sum, "_of_branch": _of_branch}


def branch_off(norm: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x`, and `x` for the residual connection. `norm` is any module."""
    is_ours = hasattr(type(norm), "_of_branch") and can_bypass(norm) and is_recorded_eagerly(x)
    # A dispatch mode would miss the kernel.
    is_ours = is_ours and x.numel() >= _FEWEST_IN_BRANCH and not routing.in_dispatch_mode()
    fused: tuple[Tensor, Tensor] | None = norm._of_branch(x) if is_ours else None
    return (norm(x), x) if fused is None else fused


def add_and_normalize(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the norm of the sum, and the sum. `norm` is any module."""
    is_ours = hasattr(type(norm), "_of_sum") and can_bypass(norm)
    fused: tuple[Tensor, Tensor] | None = norm._of_sum(x, residual) if is_ours else None
    if fused is not None:
        return fused
    total = residual + x
    return norm(total), total


def stages(trial: Trial) -> Iterator[Stage]:
    width = shape_of(dict.__getitem__(trial.module._parameters, "weight"))
    # The smaller rows show eps.
    x = trial.probe.normal(BATCH, TOKENS, *width) * torch.logspace(-4, 1, TOKENS).float()[:, None]
    return trial.stages(x, lambda norm, x: {"its output": norm(x)})
