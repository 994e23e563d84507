"""The functions of flash-attn 2.8, with their signatures and meanings, on opkiln's kernels.

These hold for every function:

- On a GPU the tensors are float16 or bfloat16, with any strides, and a head has 1 to 256 columns.
  On the CPU they may also be float32, and torch computes the result.
- Keys and values may have fewer heads than queries, if their number divides that of the queries.
- Queries align with the last keys: query i of a sequence is at position i + keys - queries.
- A query that sees no key gives zeros, and has a log-sum-exp of +inf.
- Calls compile with `torch.compile(fullgraph=True)`.

docs/flash-attn.md says how to install them as `flash_attn`, and how they differ from that package.
"""

from opkiln._requirements import require_torch as _require_torch

_require_torch()

from opkiln.flash_attn import bert_padding as bert_padding
from opkiln.flash_attn import flash_attn_interface as flash_attn_interface
from opkiln.flash_attn._batched import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
)
from opkiln.flash_attn._kv_cache import flash_attn_with_kvcache
from opkiln.flash_attn._varlen import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
