"""RMSNorm at the start of a residual branch.

The input's gradient is the norm's plus the residual connection's. If that connection leaves from
this function, the norm's backward kernel adds the two, and autograd need not.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln._core import planning
from opkiln._core.plan import Caller
from opkiln.ops._norm import op

_forward = planning.planned(op.plan_forward, Caller.AUTOGRAD)


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        eps, dtype, ctx.offset = options
        output, _, statistics = _forward(
            input, None, weight, None, 1, eps, False, ctx.offset, dtype
        )
        ctx.save_for_backward(input, weight, statistics)
        ctx.set_materialize_grads(False)
        return output, input

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor | None, grad: Tensor | None) -> tuple[Any, ...]:
        (input, weight, statistics), weight_grad = ctx.saved_tensors, None
        if output_grad is not None:
            dtype = weight.dtype if ctx.needs_input_grad[1] else None
            others = weight, statistics, False, dtype, None, ctx.offset
            grad, weight_grad, _ = op.BACKWARD(input, 1, output_grad, grad, *others)
        return grad, weight_grad if ctx.needs_input_grad[1] else None, None, None, None


def rms_norm_of_branch(
    input: Tensor, weight: Tensor, eps: float, dtype: torch.dtype, weight_offset: float
) -> tuple[Tensor, Tensor]:
    """Returns the norm over the last dimension, and a view of `input`. It is for eager calls."""
    branch: Any = _Branch
    results: tuple[Tensor, Tensor] = branch.apply(input, weight, eps, dtype, weight_offset)
    return results
