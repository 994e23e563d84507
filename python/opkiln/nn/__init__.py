"""Modules that stand in for torch's: two norms, and a linear layer with 6-bit weights.

On a GPU they run opkiln's kernels, and on CPU tensors their forward and backward passes compute
with torch. A GPU for which the wheel has no code raises `RuntimeError`.
"""

from opkiln._requirements import require_torch as _require_torch

_require_torch()

from opkiln.nn._fp6 import FP6Linear, convert_to_fp6
from opkiln.nn._norm import LayerNorm, RMSNorm

__all__ = ["FP6Linear", "LayerNorm", "RMSNorm", "convert_to_fp6"]
