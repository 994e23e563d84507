"""RMSNorm and LayerNorm, alone or fused with a residual add."""

from opkiln.ops._norm.api import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from opkiln.ops._norm.kernels import normalize

__all__ = ["add_layer_norm", "add_rms_norm", "layer_norm", "normalize", "rms_norm"]
