"""The layer's self-attention where opkiln's does not suit: torch's, fused or on its math path.

Each row of `packed` has a token's queries, then its keys, then its values. `mask` is additive.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from opkiln.deepspeed._ops.transformer import fused_attention
from opkiln.deepspeed._ops.transformer.arguments import Options
from opkiln.deepspeed._ops.transformer.subgraph import Subgraph, are_hooks_disabled


class Recorded(NamedTuple):
    """An attention whose backward pass is for the caller to run."""

    context: Tensor
    saved: Sequence[Any]
    # It takes `saved` and the context's gradient. It returns those of `packed` and a trained mask.
    gradients: Callable[[Sequence[Any], Tensor], tuple[Tensor, ...]]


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
    """Returns the context: a row with the attention of each token. torch can differentiate this."""
    function = functools.partial(_attend, options, batch, tokens)
    # Fused attention stores no probabilities anyway, but torch lacks it on some GPUs.
    if options.attn_dropout_checkpoint and torch.is_grad_enabled() and not are_hooks_disabled():
        context: Tensor = checkpoint(function, packed, mask, use_reentrant=False)
        return context
    return function(packed, mask)


def _fused_gradients(
    backend: fused_attention.Backend, dropout: float, saved: Sequence[Any], context_grad: Tensor
) -> tuple[Tensor, ...]:
    batch, heads, tokens, size = saved[0].shape
    grad = context_grad.view(batch, tokens, heads, size).transpose(1, 2)
    grads = [each.transpose(1, 2) for each in backend.backward(grad, dropout, *saved)[:3]]
    return (torch.cat(grads, 2).reshape(batch * tokens, -1),)


def record(
    options: Options,
    batch: int,
    tokens: int,
    packed: Tensor,
    mask: Tensor | None,
    is_mask_trained: bool,
) -> Recorded:
    """Does what `attend` does, inside an autograd node. `packed` is contiguous."""
    width, dropout = packed.size(1) // 3, options.attn_dropout_ratio
    size = width // options.heads
    strides = width, tokens * 3 * width, size, 3 * width, 1
    heads: Any = packed.as_strided((3, batch, options.heads, tokens, size), strides).unbind()
    if not is_mask_trained and (backend := fused_attention.choose(heads, mask, dropout)):
        results = backend.forward(heads, mask, dropout)
        context = results[0].transpose(1, 2).reshape(batch * tokens, width)
        gradients = functools.partial(_fused_gradients, backend, dropout)
        return Recorded(context, heads + results, gradients)

    subgraph, function = Subgraph(), functools.partial(attend, options, batch, tokens)
    if mask is not None and is_mask_trained:
        return Recorded(*subgraph.record(function, packed, mask), subgraph.gradients)
    function = functools.partial(function, mask=mask)
    return Recorded(*subgraph.record(function, packed), subgraph.gradients)
