"""The package's functions, and the private ones that others call, where flash-attn has them."""

from opkiln.flash_attn._batched import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
)
from opkiln.flash_attn._kv_cache import flash_attn_with_kvcache
from opkiln.flash_attn._passes import _flash_attn_backward, _flash_attn_forward
from opkiln.flash_attn._probabilities import _get_block_size_n
from opkiln.flash_attn._varlen import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

# diffusers imports these names whenever flash-attn is installed.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_get_block_size_n",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
