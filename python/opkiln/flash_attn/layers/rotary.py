"""RoPE (rotary position embedding), as models import it from flash-attn.

These compute with torch on every device, in float32, and round once. They are differentiable in
what they rotate. After a rotation in place, go on with the tensor that is returned, as only that
one has the rotation's gradient.
"""

from opkiln.flash_attn.layers._embedding import RotaryEmbedding
from opkiln.flash_attn.layers._rotations import (
    apply_rotary_emb,
    apply_rotary_emb_kv_,
    apply_rotary_emb_qkv_,
)

RotaryEmbedding.__module__ = __name__  # A pickle then names no private module.

apply_rotary_emb_func = apply_rotary_emb  # Many models use this older name.

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
]
