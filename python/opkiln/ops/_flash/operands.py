"""Checks the arguments that attention has with and without a KV cache.

Each check takes specs in a planner, and fake tensors under the compiler.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from opkiln._core import checks, scalars
from opkiln._core.dtypes import DTYPES
from opkiln._core.masking import UNBOUNDED
from opkiln._core.tensor_spec import AnyTensor, Shape, TensorSpec

MAX_HEAD_SIZE = 256
MAX_LENGTH = 2**28  # Sums of a few positions and windows then fit in 32 bits.
MASK_DTYPES = (torch.bool, *DTYPES)
_SMALLEST_SOFTCAP = 1e-6  # The kernels divide the scale by it, in float32.


def check_axes(
    name: str, tensor: AnyTensor, axes: tuple[str, ...], dtypes: Collection[torch.dtype]
) -> None:
    checks.check(name, tensor, dtypes)
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], not {tuple(tensor.shape)}.")


def check_exactly(
    name: str, tensor: AnyTensor | None, shape: Shape, dtypes: Collection[torch.dtype], why: str
) -> None:
    """Raises unless `tensor` is None, or has `shape` and one of `dtypes`."""
    if tensor is not None:
        checks.check(name, tensor, dtypes)
        if tensor.shape != shape:
            raise ValueError(
                f"{name} must have the shape {tuple(shape)}, {why}, not {tuple(tensor.shape)}."
            )


def check_heads(query: AnyTensor, key: AnyTensor, value: AnyTensor, suffix: str = "") -> None:
    """Takes tensors of `[batch, length, heads, size]`, and does not compare their batches."""
    names = "query", f"key{suffix}", f"value{suffix}"
    for name, tensor in zip(names, (query, key, value), strict=True):
        dtypes = DTYPES if tensor is query else (query.dtype,)
        check_axes(name, tensor, ("batch", "length", "heads", "head_size"), dtypes)
        if tensor.shape[1] > MAX_LENGTH:
            raise ValueError(f"{name} may have a length of 2^28, not {tensor.shape[1]}.")
        if not 1 <= tensor.shape[3] <= MAX_HEAD_SIZE:
            raise ValueError(f"{name} must have a head size from 1 to 256, not {tensor.shape[3]}.")
    heads, key_heads = query.shape[2], key.shape[2]
    if key.shape[3] != query.shape[3]:
        raise ValueError(
            f"{names[1]} must have query's head size of {query.shape[3]}, not {key.shape[3]}."
        )
    if heads % key_heads if key_heads else heads:
        raise ValueError(f"The {key_heads} heads of {names[1]} must divide query's {heads}.")
    if value.shape[:3] != key.shape[:3]:
        raise ValueError(
            f"{names[2]} must have the batch, length and heads of {names[1]}, which are "
            f"{tuple(key.shape[:3])}, not {tuple(value.shape[:3])}."
        )


def count_sequences(
    query: AnyTensor, query_offsets: AnyTensor | None, key_offsets: AnyTensor | None
) -> int:
    """Checks the offsets of packed sequences. Without them, the sequences are the batch."""
    if query_offsets is None and key_offsets is None:
        return query.shape[0]
    if query_offsets is None or key_offsets is None:
        raise ValueError("query_offsets and key_offsets go together; pass both or neither.")
    check_axes("query_offsets", query_offsets, ("sequences + 1",), (torch.int32,))
    if query_offsets.shape[0] == 0:
        raise ValueError("query_offsets must be [sequences + 1], so it cannot be empty.")
    why = "like query_offsets"
    check_exactly("key_offsets", key_offsets, query_offsets.shape, (torch.int32,), why)
    if query.shape[0] != 1:
        raise ValueError(f"With offsets, query must have a batch of 1, not {query.shape[0]}.")
    return query_offsets.shape[0] - 1


def check_slopes_and_sinks(slopes: Any, sinks: Any, sequences: int, heads: int) -> None:
    check_exactly("sinks", sinks, (heads,), DTYPES, "with a logit for each head")
    if slopes is not None:
        checks.check("slopes", slopes, (torch.float32,))
        shape = (heads,) if slopes.dim() < 2 else (sequences, heads)
        why = "as they are [heads] or [sequences, heads]"
        check_exactly("slopes", slopes, shape, (torch.float32,), why)


def number(name: str, value: Any) -> float:
    """Returns a finite number as a float."""
    if isinstance(value, (Tensor, TensorSpec)):
        raise TypeError(f"{name} must be a number, not a tensor; it would get no gradient.")
    result = scalars.real(name, value)
    if not abs(result) < 1e38:
        raise ValueError(f"{name} must be a finite number, not {result}.")
    return result


def scale_for(query: AnyTensor, scale: float | None) -> float:
    return operator.index(query.shape[-1]) ** -0.5 if scale is None else number("scale", scale)


def checked_softcap(softcap: float) -> float:
    if (softcap := number("softcap", softcap)) < 0:
        raise ValueError(f"softcap must be positive, or 0 for no cap, not {softcap}.")
    if 0 < softcap < _SMALLEST_SOFTCAP:
        raise ValueError(f"softcap must be at least 1e-6, or 0 for no cap, not {softcap}.")
    return softcap


def checked_dropout(dropout: float) -> float:
    if not 0 <= (dropout := number("dropout", dropout)) <= 1:
        raise ValueError(f"dropout must be from 0 to 1, not {dropout}.")
    return dropout


def reach(side: int | None) -> int:
    """Returns one side of a window as the kernels take it."""
    if side is None:
        return UNBOUNDED
    if (side := scalars.count("A side of window", side)) < 0:
        raise ValueError(f"A side of window must be at least 0, or None for no bound, not {side}.")
    return side if side < MAX_LENGTH else UNBOUNDED
