"""Translates between flash-attn's conventions and those of opkiln's attention."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from opkiln._core import checks
from opkiln.ops._flash import Window

WindowSize = Sequence[int] | Tensor
Result = Tensor | tuple[Tensor, Tensor, Tensor]

BATCHED = ("batch", "length", "heads", "size")
PACKED = ("tokens", "heads", "size")

_Results = TypeVar("_Results")

_THEIR_NAMES = {
    "cache_index": "cache_batch_idx",
    "cos": "rotary_cos",
    "dropout": "dropout_p",
    "key": "k",
    "key_cache": "k_cache",
    "key_offsets": "cu_seqlens_k",
    "left_padding": "cache_leftpad",
    "lengths": "cache_seqlens",
    "lse": "softmax_lse",
    "output": "out",
    "output_grad": "dout",
    "query": "q",
    "query_offsets": "cu_seqlens_q",
    "scale": "softmax_scale",
    "sin": "rotary_sin",
    "sinks": "s_aux",
    "slopes": "alibi_slopes",
    "splits": "num_splits",
    "value": "v",
    "value_cache": "v_cache",
}


def call(function: Callable[..., _Results], *tensors: Tensor, **options: Any) -> _Results:
    """Calls opkiln's attention, and has a refusal name each argument as flash-attn does."""
    try:
        return function(*tensors, **options)
    except (TypeError, ValueError) as error:
        error.args = (re.sub(r"\w+", lambda word: _THEIR_NAMES.get(word[0], word[0]), str(error)),)
        raise


def window(causal: bool, window_size: WindowSize) -> Window:
    try:
        left, right = window_size
        left, right = int(left), int(right)
    except (TypeError, ValueError):
        raise ValueError(
            f"window_size must be two integers, such as (-1, -1), not {window_size!r}."
        ) from None
    return None if left < 0 else left, 0 if causal else None if right < 0 else right


def lse(ours: Tensor) -> Tensor:
    """A query that sees no key has +inf in flash-attn, and -inf in opkiln."""
    return ours.masked_fill(ours == -math.inf, math.inf)


def check_dims(dims: Sequence[str], **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        checks.check(name, tensor, None)
        if tensor.dim() != len(dims):
            raise ValueError(f"{name} must be [{', '.join(dims)}], not {tuple(tensor.shape)}.")


def unstacked(name: str, tensor: Tensor, dims: Sequence[str]) -> tuple[Tensor, ...]:
    """Returns a view for each letter of `name`, which is qkv or kv.

    The gradient of `unbind` is one `stack`, where indexing would fill and add a tensor for each.
    """
    dims = (*dims[:-2], str(len(name)), *dims[-2:])
    checks.check(name, tensor, None)
    if tensor.dim() != len(dims) or tensor.size(-3) != len(name):
        raise ValueError(f"{name} must be [{', '.join(dims)}], not {tuple(tensor.shape)}.")
    return tensor.unbind(-3)
