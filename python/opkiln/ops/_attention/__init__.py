"""FlashAttention-2 with the Evoformer's additive biases, dense or block-sparse."""

from opkiln.ops._attention.api import block_sparse_attention, evoformer_attention
from opkiln.ops._attention.op import BACKWARD, FORWARD

__all__ = ["BACKWARD", "FORWARD", "block_sparse_attention", "evoformer_attention"]
