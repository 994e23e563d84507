"""Attention over a KV cache, for decoding."""

import torch
from torch import Tensor

from opkiln.flash_attn import _conventions
from opkiln.flash_attn._conventions import BATCHED, WindowSize
from opkiln.ops import _flash


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends keys and values to a cache in place, and attends to all that it then holds.

    The result has no gradient.

    Args:
        q: The queries, `[batch, queries, heads, size]`.
        k_cache: `[cache batch, capacity, key heads, size]`. With `block_table`,
            `[pages, page size, key heads, size]`, of any page size.
        v_cache: The same for the values.
        k: New keys, `[batch, new, key heads, size]`, to be stored from `cache_seqlens` on.
        v: The new values.
        rotary_cos: `[positions, rotated columns / 2]`. RoPE then rotates the new keys and the
            queries, at positions from `cache_seqlens` on. Without `causal` or a window, every
            query takes the first of those positions.
        rotary_sin: The sines that go with `rotary_cos`.
        cache_seqlens: How many positions are filled before the call: an integer, or int32
            `[batch]`. By default, all are.
        cache_batch_idx: int32, `[batch]`: each sequence's row of the cache.
        cache_leftpad: int32, `[batch]`: how many positions at the start of each row to ignore.
        block_table: int32, `[batch, pages of a sequence]`: each sequence's pages, in order.
        softmax_scale: As in `flash_attn_func`.
        causal: As in `flash_attn_func`.
        window_size: As in `flash_attn_func`.
        softcap: As in `flash_attn_func`.
        rotary_interleaved: Whether RoPE pairs neighbouring columns, as GPT-J does, and not the two
            halves, as Llama does.
        alibi_slopes: As in `flash_attn_func`.
        num_splits: Among how many blocks to share a sequence's keys. With 0, opkiln chooses.
        return_softmax_lse: Whether to return the log-sum-exp too.
        s_aux: As in `flash_attn_func`.

    Returns:
        The output, `[batch, queries, heads, value size]`. With `return_softmax_lse`, a tuple of
        that and the float32 log-sum-exp, `[batch, heads, queries]`.

    Raises:
        TypeError: A tensor has the wrong dtype.
        ValueError: The shapes or devices disagree, or an integer `cache_seqlens` leaves no room for
            the new keys.
    """
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        cache_seqlens = _same_lengths(cache_seqlens, q, k_cache, k, block_table)
    output, lse = _conventions.call(
        _flash.attend_to_cache,
        q,
        k_cache,
        v_cache,
        key=k,
        value=v,
        cos=rotary_cos,
        sin=rotary_sin,
        is_interleaved=rotary_interleaved,
        lengths=cache_seqlens,
        cache_index=cache_batch_idx,
        left_padding=cache_leftpad,
        block_table=block_table,
        scale=softmax_scale,
        window=_conventions.window(causal, window_size),
        slopes=alibi_slopes,
        sinks=s_aux,
        softcap=softcap,
        splits=num_splits,
    )
    return (output, _conventions.lse(lse)) if return_softmax_lse else output


def _same_lengths(
    length: int, q: Tensor, k_cache: Tensor, k: Tensor | None, block_table: Tensor | None
) -> Tensor:
    """The host knows an integer, so it can refuse what the kernels could only clip."""
    if not isinstance(length, (int, torch.SymInt)):
        raise TypeError(f"cache_seqlens must be an integer or an int32 tensor, not {length!r}.")
    _conventions.check_dims(BATCHED, q=q, k_cache=k_cache)
    capacity, new = k_cache.size(1), 0
    if block_table is not None:
        _conventions.check_dims(("batch", "pages of a sequence"), block_table=block_table)
        capacity *= block_table.size(1)
    if k is not None:
        _conventions.check_dims(BATCHED, k=k)
        new = k.size(1)
    if not 0 <= length <= capacity - new:
        raise ValueError(
            f"cache_seqlens must be 0 or more, and leave room for {new} new keys in a cache of "
            f"{capacity} positions, not {length}."
        )
    return torch.full((q.size(0),), length, dtype=torch.int32, device=q.device)
