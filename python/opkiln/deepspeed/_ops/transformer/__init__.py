"""DeepSpeed's `transformer` op: the BERT training layer.

Each function takes any dtype, whatever its suffix. DeepSpeed saves sixteen of the results of
`forward` and passes them to `backward`. Here one of them carries the autograd graph, and the others
are empty.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln.deepspeed._ops.transformer import dropout_seeds, training_layer
from opkiln.deepspeed._ops.transformer.arguments import Options, Weights

__all__ = [
    "backward_fp16",
    "backward_fp32",
    "create_transformer_layer_fp16",
    "create_transformer_layer_fp32",
    "forward_fp16",
    "forward_fp32",
]

_layers: dict[int, Options] = {}


def create_transformer_layer_fp32(
    layer_id: int,
    batch_size: int,
    hidden_dim: int,
    num_heads: int,
    intermediate_size: int,
    attn_dropout_ratio: float,
    hidden_dropout_ratio: float,
    layer_norm_eps: float,
    seed: int,
    pre_layer_norm: bool,
    test_gemm: bool,
    attn_dropout_checkpoint: bool,
    normalize_invertible: bool,
    gelu_checkpoint: bool,
    stochastic_mode: bool,
) -> int:
    if num_heads < 1 or hidden_dim % num_heads:
        raise ValueError(f"heads must divide the hidden_size of {hidden_dim}, and is {num_heads}.")
    ratios = {
        "attn_dropout_ratio": attn_dropout_ratio,
        "hidden_dropout_ratio": hidden_dropout_ratio,
    }
    for name, ratio in ratios.items():
        if not ratio < 1:
            raise ValueError(f"{name} must be less than 1, not {ratio}.")
    savings = attn_dropout_checkpoint, normalize_invertible, gelu_checkpoint
    dropouts = attn_dropout_ratio, hidden_dropout_ratio
    _layers[layer_id] = Options(
        num_heads, *dropouts, layer_norm_eps, seed, pre_layer_norm, *savings
    )
    dropout_seeds.restart(seed)
    return 0


def forward_fp32(layer_id: int, input: Tensor, input_mask: Tensor, *rest: Any) -> list[Tensor]:
    """Runs the layer. `rest` holds the twelve weights, the training flag, and unused options."""
    if layer_id not in _layers:
        raise ValueError(f"No layer has been created with the id {layer_id}.")
    weights, is_training = rest[:12], rest[12]
    leaves = [each.detach().requires_grad_(is_training) for each in (input, *weights)]
    with torch.set_grad_enabled(is_training):
        output = training_layer.run(
            _layers[layer_id], Weights(*leaves[1:]), leaves[0], input_mask, is_training
        )
    unused, carrier = input.new_empty(0), input.new_empty(0)
    vars(carrier)["opkiln_graph"] = output, leaves
    return [output.detach(), unused, carrier, *[unused] * 14]


def backward_fp32(
    layer_id: int, grad_output: Tensor, output: Tensor, inp_norm: Tensor, carrier: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    """Returns the gradients of the input and of the twelve weights."""
    with_graph, leaves = vars(carrier)["opkiln_graph"]
    return torch.autograd.grad(with_graph, tuple(leaves), grad_output)


create_transformer_layer_fp16 = create_transformer_layer_fp32
forward_fp16, backward_fp16 = forward_fp32, backward_fp32
