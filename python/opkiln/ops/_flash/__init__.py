"""Flash attention: dense, packed or over a KV cache, and under the arguments of torch's SDPA."""

from opkiln.ops._flash.api import Window, attend_to_cache, attention, attention_backward
from opkiln.ops._flash.dropped import dropout_mask
from opkiln.ops._flash.folding import unexpanded
from opkiln.ops._flash.operands import MAX_HEAD_SIZE
from opkiln.ops._flash.pages import attend_to_pages
from opkiln.ops._flash.sdpa import scaled_dot_product_attention
from opkiln.ops._flash.sdpa_checks import is_plain, why_not_sdpa

__all__ = [
    "MAX_HEAD_SIZE",
    "Window",
    "attend_to_cache",
    "attend_to_pages",
    "attention",
    "attention_backward",
    "dropout_mask",
    "is_plain",
    "scaled_dot_product_attention",
    "unexpanded",
    "why_not_sdpa",
]
