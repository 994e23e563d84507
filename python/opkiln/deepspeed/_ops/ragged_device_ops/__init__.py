"""DeepSpeed's `ragged_device_ops`: FastGen's steps that know how a batch is laid out.

Each function writes its results to its leading arguments. `engine` mends the Python around them.
"""

from opkiln.deepspeed._ops.ragged_device_ops.atoms import build_atoms, flash_attn_by_atoms
from opkiln.deepspeed._ops.ragged_device_ops.kv_cache import (
    kv_rotary_embeddings,
    kv_trained_rotary_embeddings,
    linear_kv_copy,
)
from opkiln.deepspeed._ops.ragged_device_ops.moe import moe_gather, moe_scatter, top_k_gating
from opkiln.deepspeed._ops.ragged_device_ops.tokens import gather_for_logits, ragged_embed

__all__ = [
    "build_atoms",
    "flash_attn_by_atoms",
    "gather_for_logits",
    "kv_rotary_embeddings",
    "kv_trained_rotary_embeddings",
    "linear_kv_copy",
    "moe_gather",
    "moe_scatter",
    "ragged_embed",
    "top_k_gating",
]
