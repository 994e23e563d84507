"""Calls the two passes of torch's fused attention kernels directly, as autograd would.

Running a graph of the attention alone takes the host longer than the kernels take the GPU. Each
forward function returns the output and then whatever its backward function takes after the output.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

_aten = torch.ops.aten
# In elements, of a head for FlashAttention and of a mask's rows for the efficient back end.
_ALIGNMENT = 8

# The queries, keys and values, each [batch, heads, tokens, head size].
Heads = tuple[Tensor, Tensor, Tensor]
Results = tuple[Any, ...]


class Backend(NamedTuple):
    forward: Callable[[Heads, Any, float], Results]
    backward: Callable[..., Results]  # The results start with the three gradients.


def _cudnn(heads: Heads, mask: Tensor | None, dropout: float) -> Results:
    results = torch._scaled_dot_product_cudnn_attention(*heads, mask, True, dropout)
    output, logsumexp, query_starts, key_starts, _, _, seed, offset, _ = results
    return output, logsumexp, seed, offset, mask, query_starts, key_starts


def _cudnn_backward(grad: Tensor, dropout: float, *saved: Any) -> Results:
    op, tokens = _aten._scaled_dot_product_cudnn_attention_backward.default, grad.size(2)
    return tuple(op(grad, *saved, tokens, tokens, dropout, False))


def _flash(heads: Heads, mask: None, dropout: float) -> Results:
    results = torch._scaled_dot_product_flash_attention(*heads, dropout)
    return *results[:4], *results[6:8]


def _flash_backward(grad: Tensor, dropout: float, *saved: Any) -> Results:
    op, tokens = _aten._scaled_dot_product_flash_attention_backward.default, grad.size(2)
    return tuple(op(grad, *saved[:-2], tokens, tokens, dropout, False, *saved[-2:]))


def _efficient(heads: Heads, mask: Tensor | None, dropout: float) -> Results:
    if mask is not None:
        *leading, tokens, _ = heads[0].shape
        if mask.stride(3) != 1 or any(each % _ALIGNMENT for each in mask.stride()[:3]):
            padded = mask.new_zeros(*mask.shape[:3], tokens + -tokens % _ALIGNMENT)
            mask = padded[..., :tokens].copy_(mask)
        mask = mask.expand(*leading, tokens, tokens)
    return *torch._scaled_dot_product_efficient_attention(*heads, mask, True, dropout), mask


def _efficient_backward(grad: Tensor, dropout: float, *saved: Any) -> Results:
    op, wanted = _aten._scaled_dot_product_efficient_attention_backward.default, [True] * 3
    return tuple(op(grad, *saved[:3], saved[-1], *saved[3:-1], dropout, [*wanted, False]))


def _on_cpu(heads: Heads, mask: Tensor | None, dropout: float) -> Results:
    return *torch._scaled_dot_product_flash_attention_for_cpu(*heads, dropout, attn_mask=mask), mask


def _on_cpu_backward(grad: Tensor, dropout: float, *saved: Any) -> Results:
    op = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return tuple(op(grad, *saved[:-1], dropout, False, attn_mask=saved[-1]))


_FLASH = Backend(_flash, _flash_backward)
_BACKENDS = {
    ("cpu", SDPBackend.FLASH_ATTENTION.value): Backend(_on_cpu, _on_cpu_backward),
    ("cuda", SDPBackend.FLASH_ATTENTION.value): _FLASH,
    ("cuda", SDPBackend.EFFICIENT_ATTENTION.value): Backend(_efficient, _efficient_backward),
}
# In torch 2.4, cuDNN's functions have other arguments.
if "attn_bias" in str(_aten._scaled_dot_product_cudnn_attention.default._schema):
    _BACKENDS["cuda", SDPBackend.CUDNN_ATTENTION.value] = Backend(_cudnn, _cudnn_backward)


def choose(heads: Heads, mask: Tensor | None, dropout: float) -> Backend | None:
    """Returns the back end that torch would train with, unless that needs more than a call."""
    query, key, value = heads
    kind = query.device.type
    if kind not in ("cuda", "cpu") or not query.numel():
        return None
    with torch.enable_grad():  # Some back ends have a forward pass for more cases than a backward.
        choice = torch._fused_sdp_choice(query.detach().requires_grad_(), key, value, mask, dropout)
    backend = _BACKENDS.get((kind, choice))
    return None if backend is _FLASH and query.size(3) % _ALIGNMENT else backend
