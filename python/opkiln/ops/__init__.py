"""Norms, softmax, activations, attention and quantizers, as functions of tensors."""

from opkiln._requirements import require_torch as _require_torch

_require_torch()

from opkiln.ops._activation import bias_activation, geglu, swiglu
from opkiln.ops._attention import block_sparse_attention, evoformer_attention
from opkiln.ops._norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from opkiln.ops._quantize import Quantized, dequantize, quantize
from opkiln.ops._softmax import softmax

__all__ = [
    "Quantized",
    "add_layer_norm",
    "add_rms_norm",
    "bias_activation",
    "block_sparse_attention",
    "dequantize",
    "evoformer_attention",
    "geglu",
    "layer_norm",
    "quantize",
    "rms_norm",
    "softmax",
    "swiglu",
]
