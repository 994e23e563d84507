"""Norms, softmax, activations, RoPE, attention, losses and quantizers, as functions of tensors.

These hold for every function, unless its own entry says otherwise:

- A float tensor is float32, float16 or bfloat16, with any strides. The tensors of one call are on
  one device.
- On a GPU, opkiln's kernels run on the tensor's current stream. On the CPU, the quantizers run
  opkiln's own kernels and the other functions compute with torch.
- Sums are accumulated in float32. Results are new, contiguous tensors.
- Calls compile with `torch.compile(fullgraph=True)` and can be captured in a graph.
- The functions, other than the quantizers, have first derivatives. A second derivative or a
  forward-mode one raises `NotImplementedError`.
- A sparse or nested tensor raises `TypeError`. A tensor whose storage was freed, or a GPU call that
  would need 2^32 threads or more, raises `ValueError`. A GPU for which the wheel has no code raises
  `RuntimeError`.
"""

from opkiln._requirements import require_torch as _require_torch

_require_torch()

from opkiln.ops import _dropout, _self_attention  # noqa: F401  # An exported layer names these ops.
from opkiln.ops._activation import bias_activation, geglu, swiglu
from opkiln.ops._attention import block_sparse_attention, evoformer_attention
from opkiln.ops._cross_entropy import cross_entropy, linear_cross_entropy
from opkiln.ops._flash import scaled_dot_product_attention
from opkiln.ops._norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from opkiln.ops._quantize import Quantized, dequantize, quantize
from opkiln.ops._rope import rope
from opkiln.ops._softmax import softmax

__all__ = [
    "Quantized",
    "add_layer_norm",
    "add_rms_norm",
    "bias_activation",
    "block_sparse_attention",
    "cross_entropy",
    "dequantize",
    "evoformer_attention",
    "geglu",
    "layer_norm",
    "linear_cross_entropy",
    "quantize",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "softmax",
    "swiglu",
]
