"""The KV cache: the keys and values of the tokens so far, with room for the next ones.

A cache is nothing but two tensors, so it lives exactly as long as its generation. They are views of
a larger buffer, and only views of all that a buffer holds may grow into the rest. Any others, such
as those of a beam that was reordered, are copied to a new buffer first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from opkiln._core.dtypes import ceil_div

PACKET = 8  # Heads are padded to a multiple of this, so that kernels load them in whole words.

# The attribute that describes a buffer's newest views. It is on the storage, because one on a
# tensor would pass to the tensor's copies, and outlast an assignment to `data`.
_NEWEST = "opkiln_newest"
_LEAST_SPARE_TOKENS = 64
_OWN_REFERENCES = 3  # The keys, the values and the storage's Python object.

# This is how torch's compiled code makes views. Unlike `as_strided`, it keeps no base tensor alive,
# which `is_shared` would count, and it takes a third of the time of `set_`. It checks no bounds.
_alias = vars(torch._C._dynamo.guards)["_reinterpret_tensor"]


class KVCache(NamedTuple):
    """The cached keys and values, each [sequences, key_heads, tokens, head_size]."""

    keys: Tensor
    values: Tensor


def allocate_cache(
    like: Tensor, sequences: int, heads: int, capacity: int, head_size: int
) -> KVCache:
    """Returns an empty cache with room for `capacity` tokens, in `like`'s dtype and device."""
    shape = 2, sequences, heads, capacity, ceil_div(head_size, PACKET) * PACKET
    buffer = like.new_zeros(shape) if head_size % PACKET else like.new_empty(shape)
    return resize_cache(KVCache(*buffer[..., :head_size]), 0)


def _newest_views(
    keys: Tensor, values: Tensor, shape: tuple[int, int, int, int], strides: tuple[int, ...]
) -> KVCache:
    keys, values = _alias(keys, shape, strides), _alias(values, shape, strides)
    views = keys.data_ptr(), values.data_ptr(), shape, strides, strides
    vars(keys.untyped_storage())[_NEWEST] = views
    return KVCache(keys, values)


def resize_cache(cache: KVCache, tokens: int) -> KVCache:
    """Returns views of the first `tokens` positions of a buffer from `allocate_cache`."""
    sequences, heads, _, head_size = cache.keys.shape
    return _newest_views(*cache, (sequences, heads, tokens, head_size), cache.keys.stride())


def is_shared(cache: KVCache) -> bool:
    """Whether any other tensor views the buffer, so that an edit of one would show in the other."""
    return torch._C._storage_Use_Count(cache.keys.untyped_storage()._cdata) > _OWN_REFERENCES


def copy_cache(cache: KVCache, tokens: int, limit: int) -> KVCache:
    """Returns `tokens` positions of a new buffer, which start with those of `cache`."""
    sequences, heads, known, head_size = cache.keys.shape
    # Growing by a quarter copies each token four times at most, and wastes little.
    capacity = min(tokens + max(tokens // 4, _LEAST_SPARE_TOKENS), limit)
    copy = resize_cache(allocate_cache(cache.keys, sequences, heads, capacity, head_size), tokens)
    if known:
        for new, old in zip(copy, cache, strict=True):
            new[:, :, :known] = old
    return copy


def extend_cache(
    past: KVCache | None, like: Tensor, shape: tuple[int, int, int, int], limit: int
) -> KVCache:
    """Returns `past`, followed by unset room for new keys and values of `shape`."""
    sequences, heads, tokens, head_size = shape
    if past is None:
        nothing = like.new_empty((sequences, heads, 0, head_size))
        past = KVCache(nothing, nothing)
    keys, values = past
    known, dtype, device = keys.shape[-2], like.dtype, like.device
    wanted = sequences, heads, known, head_size
    for each in past:
        if each.shape != wanted or each.dtype is not dtype or each.device != device:
            raise ValueError(
                f"The cached keys and values must be {wanted} in {dtype} on {device}, not "
                f"{tuple(each.shape)} in {each.dtype} on {each.device}; are they from another "
                "batch or model?"
            )
    total = known + tokens
    if total > limit:
        raise RuntimeError(
            f"The sequence would have {total} tokens, and max_out_tokens is {limit}; pass a larger "
            "max_out_tokens to deepspeed.init_inference, or generate fewer."
        )
    strides, notes = keys.stride(), vars(keys.untyped_storage())
    views = keys.data_ptr(), values.data_ptr(), wanted, strides, values.stride()
    # Of two threads that continue the same views, only the one that removes the note gets the room.
    is_newest = notes.get(_NEWEST) == views and notes.pop(_NEWEST, None) == views
    if is_newest and total * strides[2] <= strides[1] and not (keys.is_neg() or values.is_neg()):
        return _newest_views(keys, values, (sequences, heads, total, head_size), strides)
    return copy_cache(past, total, limit)
