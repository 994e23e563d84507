"""All that the kernels of kernels/attention can be asked, whichever op asks it."""

import math
from typing import Any, NamedTuple

import torch

from opkiln._core.dtypes import DTYPE_CODES, ceil_div
from opkiln._core.masking import UNBOUNDED
from opkiln._core.plan import Plan
from opkiln._core.symbols import larger
from opkiln._core.tensor_spec import TensorSpec

CODES = DTYPE_CODES | {torch.bool: 3}
_LONGEST_ROW_STRIDE = 2**31 - 1
# The plain kernels mask before they scale, so the scale must be positive, also as a float32.
_SMALLEST_PLAIN_SCALE = 2.0**-126


class Problem(NamedTuple):
    """The tensors are not empty, and their head sizes are multiples of 8, up to 256.

    kernels/attention/arguments.h says what the options mean. In those that are tensors, a
    dimension of size 1 is broadcast.
    """

    query: TensorSpec  # [batches, sequences, queries, heads, size]
    key: TensorSpec  # [batches, sequences, keys, key heads, size]
    value: TensorSpec  # The same, with a size of its own.
    scale: float
    key_bias: TensorSpec | None = None  # [batches, sequences, heads, keys], float or bool.
    pair_bias: TensorSpec | None = None  # [batches, sequences, heads, queries, keys], likewise.
    rounds_pair_bias: bool = False  # Whether query's dtype is exact enough for it.
    lowest_bias: float = -math.inf
    layout: TensorSpec | None = None  # bool [heads, blocks of queries, blocks of keys]
    block_size: int = 0
    query_offsets: TensorSpec | None = None
    key_offsets: TensorSpec | None = None
    slopes: TensorSpec | None = None  # [sequences, heads]
    sinks: TensorSpec | None = None  # [heads]
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    is_top_left: bool = False
    softcap: float = 0.0
    dropout: dict[str, Any] | None = None  # A `Randomness` struct.
    deterministic: bool = True

    @property
    def group(self) -> int:
        return self.query.size(3) // self.key.size(3)

    @property
    def sequences(self) -> int:
        return self.query_offsets.numel() - 1 if self.query_offsets else self.query.size(1)

    @property
    def size(self) -> int:
        """The larger of the two head sizes."""
        return larger(self.query.size(4), self.value.size(4))

    @property
    def pair_dtype(self) -> torch.dtype:
        """The dtype in which the kernels read a pair bias."""
        bias, dtype = self.pair_bias, self.query.dtype
        fits = bias is None or self.rounds_pair_bias or bias.dtype in (dtype, torch.bool)
        return dtype if fits else torch.float32

    @property
    def has_band(self) -> bool:
        """Whether there is a causal mask or a window."""
        return (self.left != UNBOUNDED) | (self.right != UNBOUNDED)

    def masked(self, mask: TensorSpec | None) -> "Problem":
        """Adds a mask of [sequences, heads, queries, keys]. One row of it needs no repacking."""
        if mask is None:
            return self
        if not self.key_bias and (mask.size(2) == 1) | (mask.stride(2) == 0):
            return self._replace(key_bias=mask.select(2, 0).unsqueeze(0))
        return self._replace(pair_bias=mask.unsqueeze(0))

    @property
    def is_plain(self) -> bool:
        """Whether the plain kernels, which have few features, could take it but for a layout."""
        features = self.key_bias, self.pair_bias, self.slopes, self.dropout
        size = self.query.size(4)
        if any(features) or self.softcap or self.scale < _SMALLEST_PLAIN_SCALE:
            return False
        return bool((size == self.value.size(4)) & ((size == 64) | (size == 128)))


def strides_of(tensor: TensorSpec, *names: str) -> dict[str, int]:
    """Names the first strides. Those of dimensions of size 1 are zero."""
    axes = zip(names, tensor.shape, tensor.strides, strict=False)
    return {f"{name}stride": stride * (size != 1) for name, size, stride in axes}


def readable(plan: Plan, heads: TensorSpec) -> TensorSpec:
    """Returns a tensor that a `Heads` struct can describe, copying if it must."""
    heads = plan.aligned(heads)
    is_near = (heads.stride(2) <= _LONGEST_ROW_STRIDE) | (heads.size(2) == 1)
    return heads if is_near else plan.copy(plan.new_like(heads), heads)


def divisor_struct(value: int) -> dict[str, int]:
    """The multiplier's excess, which is under `value`, times any 31 bits stays under 2^62."""
    return {"multiplier": ceil_div(2**62, value), "value": value}


def heads_struct(tensor: TensorSpec | None) -> dict[str, Any] | None:
    return tensor and {
        "address": tensor,
        **strides_of(tensor, "batch_", "sequence_", "row_", "head_"),
        "size": tensor.size(4),
    }


def eager(plan: Plan, tensor: TensorSpec) -> TensorSpec:
    """Returns a tensor whose memory holds its values, and not their negatives."""
    return plan.dense(tensor) if tensor.is_lazy else tensor


def numbers_struct(plan: Plan, tensor: TensorSpec) -> dict[str, Any]:
    """Takes a tensor that broadcasts to [batches, sequences, heads, any length]."""
    tensor = eager(plan, tensor)
    while tensor.dim() < 4:
        tensor = tensor.unsqueeze(0)
    strides = strides_of(tensor, "batch_", "sequence_", "head_", "")
    return {"address": tensor, **strides, "dtype": CODES[tensor.dtype]}
