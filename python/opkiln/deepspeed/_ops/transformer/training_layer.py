"""Runs `DeepSpeedTransformerLayer`: as one autograd node, or op by op if torch must see each."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkiln._core import custom_op, routing
from opkiln.deepspeed._ops.transformer import arguments, dropout_seeds, node
from opkiln.deepspeed._ops.transformer.arguments import Options, Settings, Weights
from opkiln.deepspeed._ops.transformer.forward import run as forward_pass
from opkiln.deepspeed._ops.transformer.steps import Dispatched
from opkiln.deepspeed._ops.transformer.subgraph import are_hooks_disabled
from opkiln.ops import _decode


def _op_by_op(input: Tensor, mask: Tensor | None, settings: Settings, *weights: Tensor) -> Tensor:
    batch, tokens, width = input.shape
    rows = input.reshape(batch * tokens, width)
    output: Tensor = forward_pass(
        Dispatched(), rows, mask, Weights(*weights), settings, batch, tokens
    )
    return output.view(batch, tokens, width)


# Without gradients there is no node to save, and the ops cost the host little.
_route = routing.router(_op_by_op, node.run, _op_by_op, are_hooks_disabled)


def run(
    options: Options, weights: Weights, input: Tensor, mask: Tensor | None, is_training: bool
) -> Tensor:
    narrow = custom_op.autocast_dtype(input) if isinstance(input, Tensor) else None
    eps = float(options.layer_norm_eps)
    arguments.check(input, weights, options.heads, eps, narrow is not None)
    dtype, (batch, tokens, _) = narrow or input.dtype, input.shape
    mask = _decode.checked_mask(mask, (batch, options.heads, tokens, tokens))
    if mask is not None:
        mask = _decode.additive(mask, dtype)
    if narrow is not None:  # The residuals get the dtype that they would from torch's own ops.
        is_widened = not options.pre_layer_norm and custom_op.is_widened_by_autocast(input)
        input = input.to(torch.float32 if is_widened else torch.promote_types(input.dtype, narrow))

    ratios = [  # DeepSpeed's default is -1.
        float(ratio) if is_training and ratio > 0 else 0.0
        for ratio in (options.attn_dropout_ratio, options.hidden_dropout_ratio)
    ]
    options = Options(options.heads, ratios[0], ratios[1], eps, *options[4:])
    settings = Settings(options, dtype, Weights(*[False] * len(weights)))
    is_seeded = options.seed >= 0 and max(ratios) > 0
    with (
        dropout_seeds.seeded(options.seed, input.device) if is_seeded else contextlib.nullcontext()
    ):
        layer = _op_by_op if is_dynamo_compiling() else _route
        output: Tensor = layer(input, mask, settings, *weights)
    return output


def forward(layer: Any, hidden_states: Tensor, attention_mask: Tensor | None) -> Any:
    """Replaces `DeepSpeedTransformerLayer.forward`."""
    options = Options(*[getattr(layer.config, name) for name in Options._fields])
    weights = Weights(*[getattr(layer, name) for name in Weights._fields])
    output = run(options, weights, hidden_states, attention_mask, layer.training)
    return (output,) if layer.config.return_tuple else output
