"""The arguments that both kinds of attention come down to, and the check that they agree."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opkiln._core import checks
from opkiln._core.tensor_spec import Shape, TensorSpec

_PADDING = 64  # The op's statistics have a multiple of so many queries.
# These are the limits of Evoformer and block-sparse attention. The kernels' own are wider.
MAX_LENGTH = 2**22
MAX_HEAD_SIZE = 128


class AttentionArgs(NamedTuple):
    """The arguments of `torch.ops.opkiln.attention`, in the order of its schema.

    The tensors are a `TensorSpec` each in a planner, and real elsewhere.
    """

    query: Any  # [batches, sequences, queries, heads, head_size]
    key: Any  # [batches, sequences, keys, heads, head_size]
    value: Any
    # The biases and the layout may be None, and a dimension of size 1 in them is broadcast.
    mask_bias: Any  # [batches, sequences, 1, 1, keys]
    pair_bias: Any  # [batches, sequences, heads, queries, keys]
    layout: Any  # bool [heads, blocks of queries, blocks of keys]
    block_size: int
    scale: float

    @property
    def tensors(self) -> dict[str, Any]:
        return dict(zip(self._fields, self[:6], strict=False))

    @property
    def is_empty(self) -> bool:
        return bool((self.query.numel() == 0) | (self.key.numel() == 0))

    @property
    def mask_shape(self) -> Shape:
        return *self.key.shape[:2], 1, 1, self.key.shape[2]

    @property
    def pair_shape(self) -> Shape:
        """The pair bias's gradient sums over the sequences, unless each has a bias of its own."""
        batches, sequences, queries, heads, _ = self.query.shape
        is_shared = self.pair_bias is None or self.pair_bias.shape[1] == 1
        return batches, 1 if is_shared else sequences, heads, queries, self.key.shape[2]

    @property
    def statistics_shape(self) -> Shape:
        """Each query saves its softmax's peak, which is near the maximum, and 1 / sum."""
        batches, sequences, queries, heads, _ = self.query.shape
        return batches, sequences, heads, 2, padded(queries)


def fits(shape: Sequence[int], whole: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `whole` and has as many dimensions."""
    return len(shape) == len(whole) and checks.broadcasts(shape, whole)


def blocks_of(length: int, block_size: int) -> int:
    return (length + block_size - 1) // block_size


def padded(length: int) -> int:
    return blocks_of(length, _PADDING) * _PADDING


def is_block_size(size: int) -> bool:
    return size % 16 == 0 and 0 < size <= 128


def check(args: AttentionArgs) -> None:
    """Guards the kernels, where the public functions' checks have not run or no longer hold.

    A traced call skips those, and a saved tensor may have changed since they ran.
    """
    query, key, value, mask_bias, pair_bias, layout, block_size, _ = args
    batches, sequences, queries, heads, size = query.shape
    keys = key.size(2)
    is_right = (
        key.shape == value.shape == (batches, sequences, keys, heads, size)
        and query.dtype == key.dtype == value.dtype
        and (size % checks.ALIGNMENT == 0 and size <= MAX_HEAD_SIZE)
        and (queries <= MAX_LENGTH and keys <= MAX_LENGTH)
        and (mask_bias is None or fits(mask_bias.shape, args.mask_shape))
        and (pair_bias is None or fits(pair_bias.shape, args.pair_shape))
    )
    if is_right and layout is not None:
        is_right = (
            is_block_size(block_size)
            and layout.dtype == torch.bool
            and fits(layout.shape[:1], (heads,))
            and layout.shape[1:] == (blocks_of(queries, block_size), blocks_of(keys, block_size))
        )
    if not is_right:
        shapes = {name: each.shape for name, each in args.tensors.items() if each is not None}
        raise ValueError(
            f"Attention needs heads of 8, 16 and so on to 128, and tensors that agree: {shapes}."
        )


def check_saved(
    args: AttentionArgs, output: TensorSpec, statistics: TensorSpec, output_grad: TensorSpec
) -> None:
    """Checks what the backward pass takes besides the forward pass's arguments."""
    query = args.query
    for name, tensor, shape, dtype in (
        ("output", output, query.shape, query.dtype),
        ("output_grad", output_grad, query.shape, query.dtype),
        ("statistics", statistics, args.statistics_shape, torch.float32),
    ):
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(f"{name} must be {dtype} of the shape {shape}.")
