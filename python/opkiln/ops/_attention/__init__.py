"""The planners of kernels/attention, and on them the Evoformer's and block-sparse attention."""

from opkiln.ops._attention.api import block_sparse_attention, evoformer_attention
from opkiln.ops._attention.args import MAX_HEAD_SIZE, MAX_LENGTH, AttentionArgs, fits
from opkiln.ops._attention.cached import Cache, Rotation, append, attend_in_splits
from opkiln.ops._attention.kernels import zero
from opkiln.ops._attention.op import BACKWARD, FORWARD
from opkiln.ops._attention.passes import Grads, backward, forward
from opkiln.ops._attention.problem import Problem

__all__ = [
    "BACKWARD",
    "FORWARD",
    "MAX_HEAD_SIZE",
    "MAX_LENGTH",
    "AttentionArgs",
    "Cache",
    "Grads",
    "Problem",
    "Rotation",
    "append",
    "attend_in_splits",
    "backward",
    "block_sparse_attention",
    "evoformer_attention",
    "fits",
    "forward",
    "zero",
]
