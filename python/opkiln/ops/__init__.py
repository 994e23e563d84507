"""Norms, softmax, activations, attention and quantizers, as functions of tensors."""

from opkiln._requirements import require_torch as _require_torch

_require_torch()

from opkiln.ops._activations import bias_activation, geglu, swiglu  # noqa: E402
from opkiln.ops._attention import block_sparse_attention, evoformer_attention  # noqa: E402
from opkiln.ops._norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm  # noqa: E402
from opkiln.ops._quantized import Quantized, dequantize, quantize  # noqa: E402
from opkiln.ops._softmax import softmax  # noqa: E402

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
