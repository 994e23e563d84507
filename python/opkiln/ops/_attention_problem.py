"""The one form of attention that the kernels know, and that both public functions come down to."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    query: Tensor  # [batches, sequences, queries, heads, head_size]
    key: Tensor  # [batches, sequences, keys, heads, head_size]
    value: Tensor
    # In these three, a size of 1 stands for all.
    mask_bias: Tensor | None  # [batches, sequences, 1, 1, keys]
    pair_bias: Tensor | None  # [batches, 1, heads, queries, keys]
    layout: Tensor | None  # bool [heads, blocks of queries, blocks of keys]
    block_size: int
    scale: float

    @property
    def mask_shape(self) -> tuple[int, ...]:
        return *self.key.shape[:2], 1, 1, self.key.shape[2]

    @property
    def pair_shape(self) -> tuple[int, ...]:
        batches, _, queries, heads, _ = self.query.shape
        return batches, 1, heads, queries, self.key.shape[2]
