"""Self-attention for generation, with a KV cache."""

from opkiln.ops._decode.api import (
    AttentionConfig,
    additive,
    attend,
    attend_into,
    checked_mask,
    masked_positions,
    plan_attention,
)
from opkiln.ops._decode.kv_cache import (
    KVCache,
    allocate_cache,
    copy_cache,
    extend_cache,
    is_shared,
    resize_cache,
)

__all__ = [
    "AttentionConfig",
    "KVCache",
    "additive",
    "allocate_cache",
    "attend",
    "attend_into",
    "checked_mask",
    "copy_cache",
    "extend_cache",
    "is_shared",
    "masked_positions",
    "plan_attention",
    "resize_cache",
]
