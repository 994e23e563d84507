"""The layer with opkiln's attention as one autograd node. Each pass is a plan, with no Python."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opkiln._core.autograd_node import Node
from opkiln._core.plan import Caller, Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops.transformer import backward, forward
from opkiln.deepspeed._ops.transformer.arguments import Settings, Weights
from opkiln.deepspeed._ops.transformer.first_derivatives import first_derivatives, uncompiled
from opkiln.deepspeed._ops.transformer.forward import Kept
from opkiln.deepspeed._ops.transformer.steps import Dispatched, Planned, Steps, Value


def _forward(
    plan: Plan,
    hidden_states: TensorSpec,
    attention_mask: TensorSpec | None,
    weights: Weights,
    settings: Settings,
) -> TensorSpec:
    steps = Planned(plan)
    output: TensorSpec = forward.run(steps, hidden_states, attention_mask, weights, settings)
    if plan.needs_node:
        anchor = plan.new((0,), output.dtype)
        # The parameters are saved themselves, and no views of them, so that ZeRO-3 can free them.
        saved = anchor, *weights, *Kept(**steps.kept)
        inputs = hidden_states, attention_mask, *weights
        _NODE.record(plan, inputs, (output, anchor), saved, settings)
    return output


def _gradients(
    steps: Steps, saved: Sequence[Value], settings: Settings, output_grad: Value
) -> tuple[Value, ...]:
    weights, kept = backward.unpacked(saved[1:])
    grad, context_grad, later = backward.to_attention(steps, output_grad, kept, weights, settings)
    batch, tokens, _ = shape = output_grad.shape
    given = forward.self_attention(kept.packed, kept.mask, kept.keys, settings, batch, tokens)
    packed_grad, mask_grad = steps.attention_backward(
        given, kept.context, kept.softmax_statistics, context_grad, settings.is_mask_trained
    )
    grad, earlier = backward.to_input(steps, grad, packed_grad, kept, weights, settings)
    return grad.view(*shape), mask_grad, *backward.merged(earlier, later)


def _backward(
    plan: Plan, saved: Any, settings: Settings, needs: object, output_grad: TensorSpec, _: None
) -> tuple[Value, ...]:
    return _gradients(Planned(plan), saved, settings, output_grad)


@uncompiled
def _traced_backward(
    saved: Any, settings: Settings, needs: object, output_grad: Tensor, _: None
) -> Any:
    gradients = functools.partial(_gradients, Dispatched(), saved, settings, output_grad)
    return first_derivatives(gradients, saved[0], output_grad)


_NODE = Node("transformer_layer", _backward, _traced_backward)
run, run_without_gradients = planned(_forward, Caller.AUTOGRAD), planned(_forward)
