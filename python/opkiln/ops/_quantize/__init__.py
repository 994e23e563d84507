"""Group-wise quantization to integers and small floats."""

from opkiln.ops._quantize.api import Quantized, dequantize, quantize
from opkiln.ops._quantize.floats import FLOAT_FORMATS, FloatFormat, decode_floats, encode_floats
from opkiln.ops._quantize.groups import Groups, code_bytes
from opkiln.ops._quantize.integers import (
    INTEGER_BITS,
    Shuffle,
    decode_integers,
    decode_unsigned,
    encode_integers,
    fake_quantize,
)

__all__ = [
    "FLOAT_FORMATS",
    "INTEGER_BITS",
    "FloatFormat",
    "Groups",
    "Quantized",
    "Shuffle",
    "code_bytes",
    "decode_floats",
    "decode_integers",
    "decode_unsigned",
    "dequantize",
    "encode_floats",
    "encode_integers",
    "fake_quantize",
    "quantize",
]
