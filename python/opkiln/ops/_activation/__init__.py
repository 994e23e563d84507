"""Activations fused with a bias or a gate: ReLU, SiLU, GELU, SwiGLU and GeGLU."""

from opkiln.ops._activation.api import (
    BACKWARD,
    activate_in_place,
    bias_activation,
    check_bias,
    gated,
    geglu,
    overwrite,
    swiglu,
)
from opkiln.ops._activation.kernels import FUNCTIONS, activate, biased_sum, gate_pairs
from opkiln.ops._activation.kernels import backward as activate_backward
from opkiln.ops._activation.lean import lean_gated

__all__ = [
    "BACKWARD",
    "FUNCTIONS",
    "activate",
    "activate_backward",
    "activate_in_place",
    "bias_activation",
    "biased_sum",
    "check_bias",
    "gate_pairs",
    "gated",
    "geglu",
    "lean_gated",
    "overwrite",
    "swiglu",
]
