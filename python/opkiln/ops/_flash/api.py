"""Attention on tensors of `[batch, length, heads, size]`, as other libraries' adapters call it.

The tensors may have any strides. They are float16 or bfloat16, and off a GPU also float32. Head
sizes are from 1 to 256, value's may differ from key's, and key's heads divide query's.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln.ops import _dropout
from opkiln.ops._flash import cache_op, op

Window = tuple[int | None, int | None]


def draw_seed(query: Tensor) -> Tensor | None:
    """Leaves it to the checks to refuse a query that is no tensor."""
    return _dropout.new_keys(1, query.device) if isinstance(query, Tensor) else None


def _options(
    scale: float | None,
    window: Window,
    is_top_left: bool,
    softcap: float,
    dropout: float,
    deterministic: bool,
) -> tuple[Any, ...]:
    """Returns the fields of `Call` that follow its tensors."""
    left, right = window
    is_repeatable = bool(deterministic) or torch.are_deterministic_algorithms_enabled()
    has_heads_first, stores_heads_first, wants_lse = False, False, True
    options = scale, left, right, bool(is_top_left), softcap, dropout, is_repeatable
    return *options, has_heads_first, stores_heads_first, wants_lse


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    window: Window = (None, None),
    is_top_left: bool = False,
    mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float = 0.0,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the contiguous output, and the float32 log-sum-exp of `[batch, heads, queries]`.

    Query i is at position p = i + keys - queries. A query that sees no key gets zeros, and its
    sink or -inf for a log-sum-exp. Gradients flow from the output to `query`, `key`, `value`, a
    float `mask` and `sinks`.

    Args:
        query: `[batch, queries, heads, size]`.
        key: `[batch, keys, key heads, size]`.
        value: `[batch, keys, key heads, value size]`.
        scale: Multiplies the dot products. None stands for `1 / sqrt(size)`.
        window: A query sees the keys from p - window[0] to p + window[1]. None is no bound.
        is_top_left: Makes p = i, as torch's `is_causal` does.
        mask: Broadcasts to `[batch, heads, queries, keys]`. It is true where a key is seen, or is
            added to the scores.
        key_mask: bool `[batch, keys]`, which applies as well. A batch's padding and the heads'
            bias would take far more memory as one mask.
        query_offsets: int32 `[sequences + 1]`: where each of the sequences packed in a batch of 1
            begins, and the last one ends. Rows outside all of them get zeros.
        key_offsets: The same for the keys.
        slopes: ALiBi's, float32 `[heads]` or `[sequences, heads]`. Key j gets -slope * |p - j|.
        sinks: `[heads]`: a further logit in each softmax, which has no value.
        softcap: If not 0, a scaled product s first becomes softcap * tanh(s / softcap).
        dropout: The share of the probabilities that are dropped.
        seed: The dropout's key, one int64. By default it is drawn from torch's generator.
        deterministic: Has the backward pass use no atomics, as torch's switch for that also does.
    """
    if seed is None and dropout:
        seed = draw_seed(query)
    tensors = query, key, value, mask, key_mask, query_offsets, key_offsets, slopes, sinks, seed
    options = _options(scale, window, is_top_left, softcap, dropout, deterministic)
    output, lse, _ = op.FORWARD(*tensors, *options)
    return output, lse


def attention_backward(
    output_grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    *,
    scale: float | None = None,
    window: Window = (None, None),
    slopes: Tensor | None = None,
    softcap: float = 0.0,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `query`, `key` and `value` for an unmasked batch's `attention`.

    If `output` and `lse` are those of more keys, the results are these keys' part of the gradients.
    """
    mask = key_mask = query_offsets = key_offsets = sinks = None
    tensors = query, key, value, mask, key_mask, query_offsets, key_offsets, slopes, sinks, seed
    options = _options(scale, window, False, softcap, dropout, deterministic)
    grads = op.BACKWARD(*tensors, *options, output, lse, output_grad, False, False)
    return grads[0], grads[1], grads[2]


def attend_to_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    *,
    key: Tensor | None = None,
    value: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    is_interleaved: bool = True,
    lengths: Tensor | None = None,
    cache_index: Tensor | None = None,
    left_padding: Tensor | None = None,
    block_table: Tensor | None = None,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    scale: float | None = None,
    window: Window = (None, None),
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float = 0.0,
    splits: int = 0,
) -> tuple[Tensor, Tensor]:
    """Appends `key` and `value` to a cache in place, and attends to it, without gradients.

    The results, and the arguments that `attention` has too, are as there. Indices are int32.
    A new key whose position, entry or page is outside the caches is not written.

    Args:
        query: `[batch, queries, heads, size]`.
        key_cache: `[entries, capacity, key heads, size]`, or `[pages, page size, ...]`.
        value_cache: The same, with the value size.
        key: `[batch, new keys, key heads, size]`, which is written from `lengths` on.
        value: The same, with the value size.
        cos: `[positions, rotary size / 2]`, to rotate `key` and `query`. With a bound on the
            window, query i is rotated for position `lengths + i`, and otherwise for `lengths`.
        sin: The same.
        is_interleaved: Whether a rotated pair is neighbours, and not half the rotary size apart.
        lengths: `[batch]`: where each sequence ends before the append. None is the whole capacity.
        cache_index: `[batch]`: each sequence's entry in the caches.
        left_padding: `[batch]`: where each sequence begins.
        block_table: `[batch, most pages]`: each sequence's pages.
        query_offsets: Packs the queries of the sequences of `block_table` in a batch of 1.
        key_offsets: Its differences then stand for `lengths`.
        scale: As for `attention`.
        window: Likewise.
        slopes: Likewise.
        sinks: Likewise.
        softcap: Likewise.
        splits: How many blocks of threads share a sequence's keys. With 0, it is chosen.
    """
    left, right = window
    arguments = (
        *(query, key_cache, value_cache, key, value, cos, sin),
        *(lengths, cache_index, left_padding, block_table, query_offsets, key_offsets),
        *(slopes, sinks, bool(is_interleaved), scale, left, right, softcap, splits),
    )
    run = cache_op.READ if key is None else cache_op.APPEND
    if torch.is_grad_enabled():
        with torch.no_grad():
            output, lse = run(*arguments)
    else:
        output, lse = run(*arguments)
    return output, lse
