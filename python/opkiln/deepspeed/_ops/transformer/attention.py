"""The layer's self-attention, which is torch's: fused where torch can, and its math path if not."""

import functools

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from opkiln.deepspeed._ops.transformer.arguments import Options


def _attend(
    options: Options, batch: int, tokens: int, packed: Tensor, mask: Tensor | None
) -> Tensor:
    width = packed.size(1) // 3
    parts = packed.view(batch, tokens, 3, options.heads, width // options.heads)
    query, key, value = [each.transpose(1, 2) for each in parts.unbind(2)]
    dropout = options.attn_dropout_ratio
    context = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
    return context.transpose(1, 2).reshape(batch * tokens, width)


def attend(
    options: Options, batch: int, tokens: int, packed: Tensor, mask: Tensor | None
) -> Tensor:
    """Returns the attention of each token, as a row. torch can differentiate this.

    Each row of `packed` has a token's queries, then its keys, then its values. `mask` is additive.
    """
    function = functools.partial(_attend, options, batch, tokens)
    # Fused attention stores no probabilities anyway, but torch lacks it on some GPUs.
    if options.attn_dropout_checkpoint and torch.is_grad_enabled():
        context: Tensor = checkpoint(function, packed, mask, use_reentrant=False)
        return context
    return function(packed, mask)
