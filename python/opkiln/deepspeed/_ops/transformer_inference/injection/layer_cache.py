"""Reads and writes one layer's part of transformers' KV cache.

The holder of the cache is a (keys, values) pair or a `Cache`. `Cache.update` would copy the whole
cache for each token, so `write` replaces the holder's tensors with longer views of one buffer.
"""

from typing import Any

from torch import Tensor

from opkiln.deepspeed._ops.transformer_inference.injection.parts import RefusalError
from opkiln.ops import _decode
from opkiln.ops._decode import KVCache

PAIRS = tuple, list


def _dynamic(holder: Any) -> Any:
    cache = getattr(holder, "self_attention_cache", holder)
    if type(cache).__name__ != "DynamicCache" or getattr(cache, "offloading", False):
        raise RefusalError(
            f"An injected layer takes a DynamicCache on its own device, not this "
            f"{type(cache).__name__}",
            "leave cache_implementation unset",
        )
    return cache


def read(holder: Any, index: int) -> KVCache | None:
    if holder is None or isinstance(holder, PAIRS):
        return KVCache(*holder[:2]) if holder else None
    cache = _dynamic(holder)
    if not hasattr(cache, "layers"):  # A Cache has `layers` only from transformers 4.54 on.
        keys = cache.key_cache[index] if index < len(cache.key_cache) else None
        if isinstance(keys, Tensor) and keys.shape[0] > 0:
            return KVCache(keys, cache.value_cache[index])
        return None
    layer = cache.layers[index] if index < len(cache.layers) else None
    if getattr(layer, "is_sliding", False):
        raise RefusalError("An injected layer cannot take a cache with a sliding_window")
    if layer is not None and type(layer).__name__ != "DynamicLayer":
        raise RefusalError(f"An injected layer cannot take a cache with a {type(layer).__name__}")
    if layer is None or layer.keys is None or layer.keys.dim() != 4:
        return None
    return KVCache(layer.keys, layer.values)


def _store(cache: Any, index: int, new: KVCache) -> None:
    if hasattr(cache, "layers"):
        layer = cache.layers[index]
        layer.keys, layer.values = new
    else:
        cache.key_cache[index], cache.value_cache[index] = new
        cache._seen_tokens = new.keys.shape[2]


def _unshared(cache: KVCache, limit: int) -> KVCache:
    """A fork that still holds the shorter views must not see an edit of the longer ones."""
    is_shared = _decode.is_shared(cache)
    return _decode.copy_cache(cache, cache.keys.size(2), limit) if is_shared else cache


def write(holder: Any, index: int, new: KVCache, limit: int, is_first: bool) -> Any:
    """Stores the extended cache, and returns what the model expects as the layer's `present`.

    `is_first` says that `read`, which has checked the holder, found nothing in it.
    """
    if holder is None or isinstance(holder, PAIRS):
        return tuple(_unshared(new, limit))
    cache = getattr(holder, "self_attention_cache", holder)
    if is_first:
        cache.update(new.keys[:, :, :1], new.values[:, :, :1], index)  # This sets the layer up.
    _store(cache, index, new)  # The holder's own shorter views are freed here.
    if (own := _unshared(new, limit)) is not new:
        _store(cache, index, own)
    return holder
