"""The KV cache: the keys and values of the tokens so far, with room for the next ones.

A cache is nothing but two tensors, so it lives exactly as long as its generation. They are views of
a larger buffer, and only the newest views of a buffer may grow into the rest. Any other tensors,
such as those of a beam that was reordered, are copied to a new one first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from opkiln._core.dtypes import ceil_div

PACKET = 8  # Heads are padded to a multiple of this, so that kernels load them in whole words.

_CAPACITY = "opkiln_capacity"  # The attribute that marks a buffer's newest views.
_LEAST_SPARE_TOKENS = 64


class KVCache(NamedTuple):
    """The cached keys and values, each [sequences, key_heads, tokens, head_size]."""

    keys: Tensor
    values: Tensor


def allocate_cache(
    like: Tensor, sequences: int, heads: int, capacity: int, head_size: int
) -> KVCache:
    """Returns an empty cache with room for `capacity` tokens, in `like`'s dtype and device."""
    shape = 2, sequences, heads, capacity, ceil_div(head_size, PACKET) * PACKET
    with torch.inference_mode(False):  # Inference tensors are read-only outside that mode.
        buffer = like.new_zeros(shape) if head_size % PACKET else like.new_empty(shape)
    return resize_cache(KVCache(*buffer[..., :head_size]), 0, capacity)


def resize_cache(cache: KVCache, tokens: int, capacity: int) -> KVCache:
    """Returns views of the first `tokens` positions of a buffer from `allocate_cache`."""
    keys, values = cache
    sequences, heads, _, head_size = keys.shape
    shape, strides = (sequences, heads, tokens, head_size), keys.stride()
    keys, values = keys.as_strided(shape, strides), values.as_strided(shape, strides)
    vars(keys)[_CAPACITY] = vars(values)[_CAPACITY] = capacity
    return KVCache(keys, values)


def extend_cache(
    past: KVCache | None, like: Tensor, shape: tuple[int, int, int, int], limit: int
) -> KVCache:
    """Returns `past`, followed by unset room for new keys and values of `shape`."""
    sequences, heads, tokens, head_size = shape
    known = 0
    if past is not None:
        known = past.keys.size(-2)
        wanted = (sequences, heads, known, head_size), like.dtype, like.device
        for each in past:
            if (each.shape, each.dtype, each.device) != wanted:
                raise ValueError(
                    f"The cached keys and values must be {wanted[0]} in {like.dtype} on "
                    f"{like.device}, not {tuple(each.shape)} in {each.dtype} on {each.device}; "
                    "are they from another batch or model?"
                )
    total = known + tokens
    if total > limit:
        raise RuntimeError(
            f"The sequence would have {total} tokens, and max_out_tokens is {limit}; pass a larger "
            "max_out_tokens to deepspeed.init_inference, or generate fewer."
        )
    if past is not None:
        capacity = vars(past.keys).pop(_CAPACITY, 0)
        if vars(past.values).pop(_CAPACITY, 0) == capacity >= total:
            return resize_cache(past, total, capacity)

    # Growing by a quarter copies each token four times at most, and wastes little.
    capacity = min(total + max(total // 4, _LEAST_SPARE_TOKENS), limit)
    cache = resize_cache(
        allocate_cache(like, sequences, heads, capacity, head_size), total, capacity
    )
    if past is not None:
        for new, old in zip(cache, past, strict=True):
            new[:, :, :known] = old
    return cache
