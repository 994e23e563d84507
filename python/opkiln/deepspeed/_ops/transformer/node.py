"""The layer as one autograd node: one plan forward, and two backward around the attention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln._core import autograd_node, custom_op, routing
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops.transformer import backward, forward
from opkiln.deepspeed._ops.transformer.arguments import Settings, Weights
from opkiln.deepspeed._ops.transformer.forward import Kept
from opkiln.deepspeed._ops.transformer.steps import Dispatched, Planned

_WEIGHTS, _KEPT = len(Weights._fields), len(Kept._fields)
# After a graph break, the compiler would take each function of the node for the user's. Unlike
# `torch.compiler.disable`, this does not import it until it is called.
_uncompiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch._disable_dynamo


@planned
def _forward(
    plan: Plan,
    hidden_states: TensorSpec,
    attention_mask: TensorSpec | None,
    weights: Weights,
    settings: Settings,
    needs_input_grad: tuple[bool, ...],
    *sizes: int,
) -> tuple[Any, ...]:
    """Returns the output, the settings for the backward pass, and what that pass reads."""
    settings = settings._replace(trained=Weights(*needs_input_grad[-_WEIGHTS:]))
    steps = Planned(plan, is_mask_trained=needs_input_grad[1])
    output = forward.run(steps, hidden_states, attention_mask, weights, settings, *sizes)
    return output, settings, tuple(Kept(**steps.kept)), steps.attention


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
    settings, weights = ctx.settings, Weights(*saved[:_WEIGHTS])
    kept = Kept(*saved[_WEIGHTS : _WEIGHTS + _KEPT])
    del saved[: _WEIGHTS + _KEPT]
    is_plain = routing.is_unobserved(output_grad, *weights, *kept)
    to_attention, to_input = _PLANNED_STAGES if is_plain else _DISPATCHED_STAGES

    batch, tokens, width = output_grad.shape
    grad = output_grad.reshape(batch * tokens, width)
    grad, branch_grad, later = to_attention(grad, kept, weights, settings)
    outer = kept.outer if settings.options.pre_layer_norm else None
    kept = Kept(outer=outer, outer_statistics=kept.outer_statistics, qkv_operand=kept.qkv_operand)
    branch_grad, *mask_grad = ctx.attention_gradients(saved, branch_grad)
    saved.clear()
    grad, earlier = to_input(grad, branch_grad, kept, weights, settings)
    grads = [b if a is None else a for a, b in zip(earlier, later, strict=True)]
    return grad.view(batch, tokens, width), *(mask_grad or [None]), None, *grads


class _FirstDerivatives(torch.autograd.Function):
    """Makes gradients refuse to be differentiated, where they would pass for constants."""

    @staticmethod
    def forward(ctx: Any, grads: tuple[Tensor | None, ...], *sources: Tensor) -> Any:
        return tuple(None if each is None else each.detach() for each in grads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        custom_op.refuse_gradient(ctx)


class TransformerLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, mask: Tensor | None, settings: Settings, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, and an empty anchor by which a gradient can depend on every input."""
        batch, tokens, width = input.shape
        rows, needs = input.reshape(batch * tokens, width), ctx.needs_input_grad
        output, ctx.settings, kept, (_, saved, ctx.attention_gradients) = _forward(
            rows, mask, Weights(*weights), settings, needs, batch, tokens
        )
        anchor = output.new_empty(0)
        # The parameters are saved themselves, and no views of them, so that ZeRO-3 can free them.
        ctx.save_for_backward(anchor, *weights, *kept, *saved)
        ctx.set_materialize_grads(False)
        # Autograd would forbid writing to a view of the output.
        return output.resize_(batch, tokens, width), anchor

    @staticmethod
    @_uncompiled
    def backward(ctx: Any, output_grad: Tensor | None, _: None) -> Any:
        if output_grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if custom_op.autocast_dtype(output_grad) is not None:
            # The forward pass has fixed the dtype of each product, and the kernels rely on that.
            with torch.autocast(output_grad.device.type, enabled=False):
                return TransformerLayer.backward(ctx, output_grad, None)
        anchor, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # This does nothing if the graph is retained.
        if not torch.is_grad_enabled():
            return _gradients(ctx, saved, output_grad)
        with torch.no_grad():
            grads = _gradients(ctx, saved, output_grad)
        return _FirstDerivatives.apply(grads, anchor, output_grad)  # type: ignore[no-untyped-call]


_apply = autograd_node.quick_apply(TransformerLayer)


@_uncompiled
def run(input: Tensor, mask: Tensor | None, settings: Settings, *weights: Tensor) -> Tensor:
    output: Tensor = _apply(input, mask, settings, *weights)[0]
    return output
