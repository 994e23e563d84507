"""FlashAttention-2 with the Evoformer's additive biases, dense or block-sparse."""

from opkiln.ops._attention.api import block_sparse_attention, evoformer_attention
from opkiln.ops._attention.args import (
    MAX_HEAD_SIZE,
    MAX_LENGTH,
    AttentionArgs,
    check,
    check_saved,
    padded,
)
from opkiln.ops._attention.kernels import Grads, backward, forward
from opkiln.ops._attention.op import BACKWARD, FORWARD

__all__ = [
    "BACKWARD",
    "FORWARD",
    "MAX_HEAD_SIZE",
    "MAX_LENGTH",
    "AttentionArgs",
    "Grads",
    "backward",
    "block_sparse_attention",
    "check",
    "check_saved",
    "evoformer_attention",
    "forward",
    "padded",
]
