"""Modules that stand in for torch's, with the same arguments and state dicts."""

from opkiln._requirements import require_torch as _require_torch

_require_torch()

from opkiln.nn._norms import LayerNorm, RMSNorm  # noqa: E402

__all__ = ["LayerNorm", "RMSNorm"]
