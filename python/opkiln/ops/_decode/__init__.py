"""Self-attention for generation, with a KV cache."""

from opkiln.ops._decode.api import Heads, additive, attend, checked_mask, out_of_sight
from opkiln.ops._decode.kv_cache import KeyValues, allocate_cache, extend_cache, resize_cache

__all__ = [
    "Heads",
    "KeyValues",
    "additive",
    "allocate_cache",
    "attend",
    "checked_mask",
    "extend_cache",
    "out_of_sight",
    "resize_cache",
]
