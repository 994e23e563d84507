"""Modules that stand in for torch's."""

from opkiln._requirements import require_torch as _require_torch

_require_torch()

from opkiln.nn._fp6_linear import FP6Linear, convert_to_fp6  # noqa: E402
from opkiln.nn._norms import LayerNorm, RMSNorm  # noqa: E402

__all__ = ["FP6Linear", "LayerNorm", "RMSNorm", "convert_to_fp6"]
