"""The layer as one autograd node: two plans forward and three backward, around the attention."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln._core import custom_op
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln.deepspeed._ops.transformer import attention, backward, forward
from opkiln.deepspeed._ops.transformer.arguments import Settings, Weights
from opkiln.deepspeed._ops.transformer.forward import Kept
from opkiln.deepspeed._ops.transformer.steps import Dispatched, Planned
from opkiln.deepspeed._ops.transformer.subgraph import Subgraph


def _planned(stage: Callable[..., Any], *, keeps: bool = False) -> Callable[..., Any]:
    @functools.wraps(stage)  # Errors then name the stage's arguments.
    def planner(plan: Plan, *arguments: Any) -> Any:
        result = stage(steps := Planned(plan), *arguments)
        return (result, Kept(**steps.kept)) if keeps else result

    return planned(planner)


_BEFORE_ATTENTION = _planned(forward.before_attention, keeps=True)
_AFTER_ATTENTION = _planned(forward.after_attention, keeps=True)
_STAGES = backward.from_output, backward.to_attention, backward.to_input
_PLANNED_STAGES = [_planned(stage) for stage in _STAGES]
# A mode, or a batch of gradients, can meet a backward pass whose forward pass was a plan.
_DISPATCHED_STAGES = [functools.partial(stage, Dispatched()) for stage in _STAGES]

_WEIGHTS, _KEPT = len(Weights._fields), len(Kept._fields)


def _merged(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [b if a is None else a for a, b in zip(first, second, strict=True)]


def _gradients(ctx: Any, saved: list[Any], output_grad: Tensor) -> tuple[Tensor | None, ...]:
    """Takes the tensors out of `saved`, and drops each when it is last read."""
    settings, weights = ctx.settings, Weights(*saved[:_WEIGHTS])
    kept = Kept(*saved[_WEIGHTS : _WEIGHTS + _KEPT])
    del saved[: _WEIGHTS + _KEPT]
    is_plain = custom_op.is_unobserved(output_grad, *weights, *kept)
    from_output, to_attention, to_input = _PLANNED_STAGES if is_plain else _DISPATCHED_STAGES

    batch, tokens, width = output_grad.shape
    grad = output_grad.reshape(batch * tokens, width)
    grad, branch_grad, last = from_output(grad, kept, weights, settings)
    outer = kept.outer if settings.options.pre_layer_norm else None
    kept = kept._replace(outer=outer, activated=None)
    grad, branch_grad, middle = to_attention(grad, branch_grad, kept, weights, settings)
    kept = Kept(outer=outer, outer_statistics=kept.outer_statistics, qkv_operand=kept.qkv_operand)
    branch_grad, *mask_grad = ctx.attention.gradients(saved, branch_grad)
    saved.clear()
    grad, first = to_input(grad, branch_grad, kept, weights, settings)
    grads = _merged(first, _merged(middle, last))
    return grad.view(batch, tokens, width), *(mask_grad or [None]), None, None, *grads


class _FirstDerivatives(torch.autograd.Function):
    """Makes gradients refuse to be differentiated, where they would pass for constants."""

    @staticmethod
    def forward(ctx: Any, grads: tuple[Tensor | None, ...], *sources: Tensor) -> Any:
        return tuple(None if each is None else each.detach() for each in grads)

    backward = staticmethod(custom_op.refuse_gradient)


class TransformerLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        mask: Tensor | None,
        keys: Tensor | None,
        settings: Settings,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, and an empty anchor by which a gradient can depend on every input."""
        _, is_mask_trained, _, _, *trained = ctx.needs_input_grad
        ctx.settings = settings = Settings(settings.options, settings.dtype, Weights(*trained))
        weights, (batch, tokens, width) = Weights(*parameters), input.shape
        rows = input.reshape(batch * tokens, width)
        packed, early = _BEFORE_ATTENTION(rows, weights, settings)

        ctx.attention = Subgraph()
        attend = functools.partial(attention.attend, settings.options, batch, tokens)
        if is_mask_trained:
            context, saved = ctx.attention.record(attend, packed, mask)
        else:
            context, saved = ctx.attention.record(functools.partial(attend, mask=mask), packed)
        del packed

        output, late = _AFTER_ATTENTION(rows, context, keys, weights, settings)
        anchor = output.new_empty(0)
        # The parameters are saved themselves, and no views of them, so that ZeRO-3 can free them.
        ctx.save_for_backward(anchor, *parameters, *_merged(early, late), *saved)
        # Autograd would forbid writing to a view of the output.
        return output.resize_(batch, tokens, width), anchor

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor, _: Tensor) -> Any:
        anchor, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # This does nothing if the graph is retained.
        if not torch.is_grad_enabled():
            return _gradients(ctx, saved, output_grad)
        with torch.no_grad():
            grads = _gradients(ctx, saved, output_grad)
        return _FirstDerivatives.apply(grads, anchor, output_grad)


def run(*arguments: Any) -> Tensor:
    output: Tensor = TransformerLayer.apply(*arguments)[0]
    return output
