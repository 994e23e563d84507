"""Plans the launches of flash attention."""

from typing import Any, NamedTuple


class FlashArgs(NamedTuple):
    query: Any
    key: Any
    value: Any
    mask: Any
    query_offsets: Any
    key_offsets: Any
    slopes: Any
    sinks: Any
    seed: Any
    scale: float
    left: int
    right: int
    is_top_left: bool
    softcap: float
    dropout: float
    deterministic: bool


class CacheArgs(NamedTuple):
    query: Any
    key_cache: Any
    value_cache: Any
    lengths: Any
    cache_index: Any
    left_padding: Any
    block_table: Any
    query_offsets: Any
    key_offsets: Any
    slopes: Any
    sinks: Any
    appended: int
    scale: float
    left: int
    right: int
    softcap: float
    splits: int
