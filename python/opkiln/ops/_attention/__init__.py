"""Attention with additive biases, as the Evoformer has it, dense or block-sparse."""

from opkiln.ops._attention.api import BACKWARD, FORWARD, block_sparse_attention, evoformer_attention

__all__ = ["BACKWARD", "FORWARD", "block_sparse_attention", "evoformer_attention"]
