"""Linear cross-entropy for a caller who has asked for the whole batch as one chunk.

No sum then spans chunks. So the logits' gradient is kept in their place, and the backward pass
writes the weight's gradient once, in its own dtype.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln._core import custom_op, planning
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._cross_entropy import chunks, kernels, linear_op
from opkiln.ops._cross_entropy.objective import Objective


@planning.planned
def _overwritten(plan: Plan, logits: TensorSpec, reduction: str, *of_objective: Any) -> Any:
    objective = kernels.readable(plan, Objective(*of_objective), logits.size(1))
    terms = plan.new((2, logits.size(0)), torch.float32)
    kernels.score_and_overwrite(plan, logits, objective, terms, kernels.Upstream())
    return kernels.reduced(plan, terms, reduction)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, *options: Any) -> Any:
        classes = weight.size(0)
        logits = input.new_empty(input.size(0), chunks.rounded_up(classes))[:, :classes]
        if bias is None:
            torch.mm(input, weight.t(), out=logits)
        else:
            torch.addmm(bias, input, weight.t(), out=logits)
        loss, divisor = _overwritten(logits, *options)
        ctx.save_for_backward(input, weight, logits, divisor)
        return loss

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # The saved gradient would pass for a constant.
            custom_op.refuse_gradient(ctx)
        (input, weight, grad, divisor), needs = ctx.saved_tensors, ctx.needs_input_grad

        def scaled(small: Tensor) -> Any:
            return linear_op.RESCALE(small, loss_grad, divisor, 1.0, input.dtype)

        return (
            scaled(grad @ weight) if needs[0] else None,
            grad.t() @ scaled(input) if needs[1] else None,
            scaled(grad.sum(0, dtype=torch.float32)) if needs[2] else None,
            *[None] * (len(needs) - 3),
        )


def suits(input: Tensor, scored: Objective, reduction: str) -> bool:
    """float16 has too little range for an input that is scaled by the loss's gradient."""
    constants = [each for each in scored[:2] if each is not None]
    is_plain = reduction != "none" and not any(each.requires_grad for each in constants)
    return is_plain and input.dtype != torch.float16 and input.size(0) > 0


def loss(input: Tensor, weight: Tensor, bias: Any, scored: Objective, reduction: str) -> Tensor:
    """The tensors are plain, and have one dtype."""
    function: Any = _Whole
    result: Tensor = function.apply(input, weight, bias, reduction, *scored)
    return result
