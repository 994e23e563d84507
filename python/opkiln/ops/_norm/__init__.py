"""RMSNorm and LayerNorm, alone or fused with a residual add."""

from opkiln.ops._norm.api import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from opkiln.ops._norm.branch import rms_norm_of_branch
from opkiln.ops._norm.kernels import backward as norm_backward
from opkiln.ops._norm.kernels import normalize
from opkiln.ops._norm.op import BACKWARD, FORWARD

__all__ = [
    "BACKWARD",
    "FORWARD",
    "add_layer_norm",
    "add_rms_norm",
    "layer_norm",
    "norm_backward",
    "normalize",
    "rms_norm",
    "rms_norm_of_branch",
]
