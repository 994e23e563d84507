"""Activations fused with a bias or a gate: ReLU, SiLU, GELU, SwiGLU and GeGLU."""

from opkiln.ops._activation.api import (
    activate_in_place,
    bias_activation,
    check_bias,
    gated,
    geglu,
    swiglu,
)
from opkiln.ops._activation.kernels import activate, biased_sum, gate_pairs

__all__ = [
    "activate",
    "activate_in_place",
    "bias_activation",
    "biased_sum",
    "check_bias",
    "gate_pairs",
    "gated",
    "geglu",
    "swiglu",
]
