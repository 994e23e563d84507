"""The rotation without autograd, which ModernBERT imports in transformers 4. It needs no Triton."""

import torch
from torch import Tensor

from opkiln.flash_attn.layers.rotary import apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Computes `apply_rotary_emb`, or with `conjugate` its inverse, which is also its gradient."""
    with torch.no_grad():
        sin = -sin if conjugate else sin
        return apply_rotary_emb(
            x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens, max_seqlen
        )
