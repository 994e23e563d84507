"""The layer with torch's attention as one autograd node.

The forward pass is one plan. The backward pass has one on each side of the attention.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln._core import autograd_node, routing
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops.transformer import backward, forward
from opkiln.deepspeed._ops.transformer.arguments import Settings, Weights
from opkiln.deepspeed._ops.transformer.first_derivatives import first_derivatives, uncompiled
from opkiln.deepspeed._ops.transformer.forward import Kept
from opkiln.deepspeed._ops.transformer.steps import Dispatched, Planned


@planned
def _forward(
    plan: Plan,
    hidden_states: TensorSpec,
    attention_mask: TensorSpec | None,
    weights: Weights,
    settings: Settings,
) -> tuple[Any, ...]:
    """Returns the output, and what the backward pass reads."""
    steps = Planned(plan)
    output = forward.run(steps, hidden_states, attention_mask, weights, settings)
    return output, tuple(Kept(**steps.kept)), steps.recorded


def _planned(stage: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stage)  # Errors then name the stage's arguments.
    def planner(plan: Plan, *arguments: Any) -> Any:
        return stage(Planned(plan), *arguments)

    return planned(planner)


_STAGES: list[Callable[..., Any]] = [backward.to_attention, backward.to_input]
_PLANNED_STAGES = [_planned(stage) for stage in _STAGES]
# A mode, or a batch of gradients, can meet a backward pass whose forward pass was a plan.
_DISPATCHED_STAGES: list[Callable[..., Any]] = [
    functools.partial(stage, Dispatched()) for stage in _STAGES
]


def _gradients(ctx: Any, saved: list[Any], output_grad: Tensor) -> tuple[Tensor | None, ...]:
    """Takes the tensors out of `saved`, and drops each after the last stage that reads it."""
    settings, (weights, kept) = ctx.settings, backward.unpacked(saved)
    del saved[: len(weights) + len(kept)]
    is_plain = routing.is_unobserved(output_grad, *weights, *kept)
    to_attention, to_input = _PLANNED_STAGES if is_plain else _DISPATCHED_STAGES

    grad, branch_grad, later = to_attention(output_grad, kept, weights, settings)
    outer = kept.outer if settings.options.pre_layer_norm else None
    kept = Kept(outer=outer, outer_statistics=kept.outer_statistics, qkv_operand=kept.qkv_operand)
    branch_grad, *mask_grad = ctx.attention_gradients(saved, branch_grad)
    saved.clear()
    grad, earlier = to_input(grad, branch_grad, kept, weights, settings)
    grads = backward.merged(earlier, later)
    return grad.view(output_grad.shape), *(mask_grad or [None]), None, *grads


class TransformerLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, mask: Tensor | None, settings: Settings, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        output, kept, recorded = _forward(input, mask, Weights(*weights), settings)
        ctx.settings, ctx.attention_gradients = settings, recorded.gradients
        anchor = output.new_empty(0)
        ctx.save_for_backward(anchor, *weights, *kept, *recorded.saved)
        ctx.set_materialize_grads(False)
        return output, anchor

    @staticmethod
    @uncompiled
    def backward(ctx: Any, output_grad: Tensor | None, _: None) -> Any:
        if output_grad is None:
            return (None,) * len(ctx.needs_input_grad)
        anchor, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # This does nothing if the graph is retained.
        gradients = functools.partial(_gradients, ctx, saved, output_grad)
        return first_derivatives(gradients, anchor, output_grad)


_apply = autograd_node.quick_apply(TransformerLayer)


@uncompiled
def run(input: Tensor, mask: Tensor | None, weights: Weights, settings: Settings) -> Tensor:
    output: Tensor = _apply(input, mask, settings, *weights)[0]
    return output
