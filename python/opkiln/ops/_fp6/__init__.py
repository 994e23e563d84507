"""A linear layer whose weights are 6-bit floats."""

from opkiln.ops._fp6.api import decode, linear
from opkiln.ops._fp6.packing import PACKING_VERSION, codes_shape, pack

__all__ = ["PACKING_VERSION", "codes_shape", "decode", "linear", "pack"]
