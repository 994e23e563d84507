"""A linear layer whose weights are 6-bit floats."""

from opkiln.ops._fp6.api import decode, linear
from opkiln.ops._fp6.kernels import Weights, multiply
from opkiln.ops._fp6.packing import PACKING_VERSION, PLANE_BYTES, codes_shape, pack, pack_values

__all__ = [
    "PACKING_VERSION",
    "PLANE_BYTES",
    "Weights",
    "codes_shape",
    "decode",
    "linear",
    "multiply",
    "pack",
    "pack_values",
]
