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
_ALIGNMENT = 8  # In elements, of a mask's rows for the efficient back end.

# The queries, keys and values, each [batch, heads, tokens, head size].
Heads = tuple[Tensor, Tensor, Tensor]
Results = tuple[Any, ...]


class Backend(NamedTuple):
    forward: Callable[[Heads, Any, float], Results]
    backward: Callable[..., Results]  # The results start with the three gradients.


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


# These are the back ends for float32. On a GPU, nearly all else runs opkiln's attention.
_BACKENDS = {
    ("cpu", SDPBackend.FLASH_ATTENTION.value): Backend(_on_cpu, _on_cpu_backward),
    ("cuda", SDPBackend.EFFICIENT_ATTENTION.value): Backend(_efficient, _efficient_backward),
}


def choose(heads: Heads, mask: Tensor | None, dropout: float) -> Backend | None:
    """Returns the back end that torch would train with, if it is one of those above."""
    query, key, value = heads
    kind = query.device.type
    if kind not in ("cuda", "cpu") or not query.numel():
        return None
    with torch.enable_grad():  # Some back ends have a forward pass for more cases than a backward.
        choice = torch._fused_sdp_choice(query.detach().requires_grad_(), key, value, mask, dropout)
    return _BACKENDS.get((kind, choice))
