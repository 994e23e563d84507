"""The arguments of the ops that attend to a KV cache, and the check that they agree."""

from typing import Any, NamedTuple

import torch

from opkiln._core import scalars
from opkiln._core.tensor_spec import Shape
from opkiln.ops._flash import operands
from opkiln.ops._flash.kernels import CacheArgs

_TENSORS = 15
_INDICES = (torch.int32,)


def schema(caches: str) -> str:
    """Takes the part that declares the two caches, which says whether they are written."""
    return (
        f"(Tensor query, {caches}, Tensor? key, Tensor? value, Tensor? cos, Tensor? sin, "
        "Tensor? lengths, Tensor? cache_index, Tensor? left_padding, Tensor? block_table, "
        "Tensor? query_offsets, Tensor? key_offsets, Tensor? slopes, Tensor? sinks, "
        "bool is_interleaved, float? scale, SymInt? left, SymInt? right, float softcap, "
        "SymInt splits) -> (Tensor, Tensor)"
    )


class CacheCall(NamedTuple):
    """The fields are in the order of the schema, and mean what they do for `attend_to_cache`."""

    query: Any
    key_cache: Any
    value_cache: Any
    key: Any
    value: Any
    cos: Any
    sin: Any
    lengths: Any
    cache_index: Any
    left_padding: Any
    block_table: Any
    query_offsets: Any
    key_offsets: Any
    slopes: Any
    sinks: Any
    is_interleaved: bool
    scale: float | None
    left: int | None
    right: int | None
    softcap: float
    splits: int

    @property
    def tensors(self) -> dict[str, Any]:
        return dict(zip(self._fields, self[:_TENSORS], strict=False))

    @property
    def output_shape(self) -> Shape:
        return *self.query.shape[:3], self.value_cache.shape[3]

    @property
    def lse_shape(self) -> Shape:
        batch, queries, heads, _ = self.query.shape
        return batch, heads, queries

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        rows: int = self.key_cache.shape[1]
        return rows if self.block_table is None else rows * self.block_table.shape[1]

    def check(self) -> None:
        """Checks the tensors."""
        operands.check_heads(self.query, self.key_cache, self.value_cache, "_cache")
        sequences = operands.count_sequences(self.query, self.query_offsets, self.key_offsets)
        operands.check_slopes_and_sinks(self.slopes, self.sinks, sequences, self.query.shape[2])
        self._check_combination()
        for name in ("lengths", "cache_index", "left_padding"):
            why = "with a number for each sequence"
            operands.check_exactly(name, getattr(self, name), (sequences,), _INDICES, why)
        if self.block_table is not None:
            self._check_block_table(sequences)
        elif self.cache_index is None and self.key_cache.shape[0] < sequences:
            raise ValueError(
                f"key_cache must have a row for each of {sequences} sequences, not "
                f"{self.key_cache.shape[0]}; or pass cache_index or block_table."
            )
        if self.key is not None:
            self._check_new_keys()
        if self.cos is not None:
            self._check_rotation()

    def _check_combination(self) -> None:
        given = {name for name, each in self.tensors.items() if each is not None}
        for name, needed in _NEEDS:
            if name in given and needed not in given:
                raise ValueError(f"{name} needs {needed}; pass both or neither.")
        for name, other in _CONFLICTS:
            if name in given and other in given:
                raise ValueError(f"{name} cannot go with {other}; pass only one of them.")

    def _check_block_table(self, sequences: int) -> None:
        operands.check_axes("block_table", self.block_table, ("sequences", "pages"), _INDICES)
        if self.block_table.shape[0] != sequences:
            raise ValueError(
                f"block_table must have a row for each of {sequences} sequences, not "
                f"{self.block_table.shape[0]}."
            )
        if self.capacity > operands.MAX_LENGTH:
            raise ValueError(f"A row of block_table may cover 2^28 keys, not {self.capacity}.")

    def _check_new_keys(self) -> None:
        dtypes, axes = (self.query.dtype,), ("batch", "new keys", "heads", "head_size")
        operands.check_axes("key", self.key, axes, dtypes)
        rows, why = (self.query.shape[0], self.key.shape[1]), "to fit query's batch and the cache"
        operands.check_exactly("key", self.key, (*rows, *self.key_cache.shape[2:]), dtypes, why)
        shape = *rows, *self.value_cache.shape[2:]
        operands.check_exactly("value", self.value, shape, dtypes, why)
        if rows[1] > self.capacity:
            raise ValueError(
                f"key has {rows[1]} new keys, but the cache holds only {self.capacity}; enlarge it."
            )

    def _check_rotation(self) -> None:
        cos, dtypes = self.cos, dict.fromkeys((self.query.dtype, torch.float32))
        operands.check_axes("cos", cos, ("positions", "rotary size / 2"), dtypes)
        operands.check_exactly("sin", self.sin, cos.shape, (cos.dtype,), "like cos")
        if not 0 < 2 * cos.shape[1] <= self.query.shape[3]:
            raise ValueError(
                f"cos must have from 1 to {self.query.shape[3] // 2} columns, which is half "
                f"the head size, not {cos.shape[1]}."
            )
        if cos.shape[0] < self.capacity:
            raise ValueError(
                f"cos must have a row for each of the cache's {self.capacity} positions, not "
                f"{cos.shape[0]}."
            )

    def for_kernels(self) -> CacheArgs:
        """Checks everything, and returns what attention needs once the new keys are cached."""
        self.check()
        if (splits := scalars.count("splits", self.splits)) < 0:
            raise ValueError(f"splits must be positive, or 0 to have it chosen, not {splits}.")
        return CacheArgs(
            query=self.query,
            key_cache=self.key_cache,
            value_cache=self.value_cache,
            lengths=self.lengths,
            cache_index=self.cache_index,
            left_padding=self.left_padding,
            block_table=self.block_table,
            query_offsets=self.query_offsets,
            key_offsets=self.key_offsets,
            slopes=self.slopes,
            sinks=self.sinks,
            appended=0 if self.key is None else self.key.shape[1],
            scale=operands.scale_for(self.query, self.scale),
            left=operands.reach(self.left),
            right=operands.reach(self.right),
            softcap=operands.checked_softcap(self.softcap),
            splits=splits,
        )


_NEEDS = (
    ("key", "value"),
    ("value", "key"),
    ("key", "lengths"),
    ("cos", "sin"),
    ("sin", "cos"),
    ("cos", "key"),
    ("query_offsets", "block_table"),
)
_CONFLICTS = (
    ("cache_index", "block_table"),
    ("left_padding", "block_table"),
    ("lengths", "key_offsets"),
)
