"""Self-attention for generation, with a KV cache."""

from opkiln.ops._decode.api import AttentionConfig, additive, attend, checked_mask, masked_positions
from opkiln.ops._decode.kv_cache import KVCache, allocate_cache, extend_cache, resize_cache

__all__ = [
    "AttentionConfig",
    "KVCache",
    "additive",
    "allocate_cache",
    "attend",
    "checked_mask",
    "extend_cache",
    "masked_positions",
    "resize_cache",
]
