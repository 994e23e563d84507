"""Runs `DeepSpeedTransformerLayer`: as one autograd node, or op by op if torch must see each."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkiln._core import custom_op, routing
from opkiln._core.planning import checked_once
from opkiln._core.tensor_spec import AnyTensor
from opkiln.deepspeed._ops.transformer import (
    arguments,
    dropout_seeds,
    flops,
    node,
    staged_node,
)
from opkiln.deepspeed._ops.transformer.arguments import Options, Settings, Weights
from opkiln.deepspeed._ops.transformer.forward import run as forward_pass
from opkiln.deepspeed._ops.transformer.steps import Dispatched
from opkiln.deepspeed._ops.transformer.subgraph import are_hooks_disabled
from opkiln.ops import _decode, _self_attention

flops.enable()


def _op_by_op(input: Tensor, mask: Tensor | None, weights: Weights, settings: Settings) -> Tensor:
    output: Tensor = forward_pass(Dispatched(), input, mask, weights, settings)
    return output


_with_own_attention = routing.router(node.run_without_gradients, node.run, _op_by_op)
_with_torch_attention = routing.router(_op_by_op, staged_node.run, _op_by_op, are_hooks_disabled)


def _ratio(options: Options, name: str) -> float:
    if (ratio := getattr(options, name)) > 1:
        raise ValueError(f"{name} must be at most 1, not {ratio}.")
    return float(ratio) if ratio > 0 else 0.0  # DeepSpeed's default is -1.


@checked_once
def _settings(
    input: AnyTensor,
    weights: Weights,
    options: Options,
    is_training: bool,
    narrow: torch.dtype | None,
    is_on_gpu: bool,
    are_trained: list[bool],
) -> Settings:
    """`narrow` is autocast's dtype. `are_trained` is of the mask, and then of each weight."""
    heads, eps = operator.index(options.heads), float(options.layer_norm_eps)
    arguments.check(input, weights, heads, eps, narrow is not None)
    in_attention = _ratio(options, "attn_dropout_ratio") if is_training else 0.0
    hidden = _ratio(options, "hidden_dropout_ratio") if is_training else 0.0
    options = Options(heads, in_attention, hidden, eps, *options[4:])
    dtype, head_size = narrow or input.dtype, weights.attn_ow.size(1) // heads
    # Gradients play no part, as checkpointing must get the same dropout with and without them.
    has_own_attention = is_on_gpu and _self_attention.suits(dtype, head_size)
    return Settings(options, dtype, has_own_attention, are_trained[0], Weights(*are_trained[1:]))


def run(
    options: Options, weights: Weights, input: Tensor, mask: Tensor | None, is_training: bool
) -> Tensor:
    is_tensor = isinstance(input, Tensor)
    narrow = custom_op.autocast_dtype(input) if is_tensor else None
    is_on_gpu = is_tensor and custom_op.is_on_gpu(input)
    are_trained = [isinstance(each, Tensor) and each.requires_grad for each in (mask, *weights)]
    settings = _settings(input, weights, options, is_training, narrow, is_on_gpu, are_trained)
    options, (batch, tokens, _) = settings.options, input.shape
    mask = _decode.checked_mask(mask, (batch, options.heads, tokens, tokens))
    if mask is not None and not settings.has_own_attention:
        mask = _decode.additive(mask, settings.dtype)
    if narrow is not None:  # The residuals get the dtype that they would from torch's own ops.
        is_widened = not options.pre_layer_norm and custom_op.is_widened_by_autocast(input)
        input = input.to(torch.float32 if is_widened else torch.promote_types(input.dtype, narrow))

    route = _with_own_attention if settings.has_own_attention else _with_torch_attention
    layer: Callable[..., Tensor] = _op_by_op if is_dynamo_compiling() else route
    if options.seed < 0 or not (options.attn_dropout_ratio or options.hidden_dropout_ratio):
        return layer(input, mask, weights, settings)
    with dropout_seeds.seeded(options.seed, input.device):
        return layer(input, mask, weights, settings)


def forward(layer: Any, hidden_states: Tensor, attention_mask: Tensor | None) -> Any:
    """Replaces `DeepSpeedTransformerLayer.forward`."""
    options = Options(*[getattr(layer.config, name) for name in Options._fields])
    weights = Weights(*[getattr(layer, name) for name in Weights._fields])
    output = run(options, weights, hidden_states, attention_mask, layer.training)
    return (output,) if layer.config.return_tuple else output
