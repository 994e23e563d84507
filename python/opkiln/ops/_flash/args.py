"""The arguments of `torch.ops.opkiln.flash_attention`, and the check that they agree."""

from typing import Any, NamedTuple

import torch

from opkiln._core import checks
from opkiln._core.tensor_spec import Shape, contiguous_strides
from opkiln.ops._flash import operands
from opkiln.ops._flash.kernels import FlashArgs

TENSORS = 10  # So many of the fields, from the first on, are tensors or None.

SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? key_mask, "
    "Tensor? query_offsets, Tensor? key_offsets, Tensor? slopes, Tensor? sinks, Tensor? seed, "
    "float? scale, SymInt? left, SymInt? right, bool is_top_left, float softcap, float dropout, "
    "bool deterministic, bool has_heads_first, bool stores_heads_first, bool wants_lse"
)


class Call(NamedTuple):
    """The fields are in the order of the schema, and mean what they do for `attention`.

    The op takes the caller's own axes, as each view would cost an eager call a node of autograd.
    """

    query: Any
    key: Any
    value: Any
    mask: Any  # It may have fewer than four dimensions.
    key_mask: Any
    query_offsets: Any
    key_offsets: Any
    slopes: Any
    sinks: Any
    seed: Any
    scale: float | None
    left: int | None
    right: int | None
    is_top_left: bool
    softcap: float
    dropout: float
    deterministic: bool
    has_heads_first: bool  # Whether the axes are [batch, heads, length, size], as torch's are.
    stores_heads_first: bool  # Whether such results are contiguous, and not their transposes.
    wants_lse: bool

    @property
    def tensors(self) -> dict[str, Any]:
        return dict(zip(self._fields, self[:TENSORS], strict=False))

    def rows_first(self, tensor: Any) -> Any:
        """Views a tensor of the caller's with the kernels' axes."""
        return tensor.transpose(1, 2) if self.has_heads_first else tensor

    def strides_for(self, shape: Shape) -> Shape:
        """Returns the strides of an output or a gradient that has the caller's axes."""
        if self.stores_heads_first or not self.has_heads_first:
            return contiguous_strides(shape)
        batch, row, head, element = contiguous_strides((shape[0], shape[2], shape[1], shape[3]))
        return batch, head, row, element

    @property
    def output_shape(self) -> Shape:
        return *self.query.shape[:3], self.value.shape[3]

    @property
    def lse_shape(self) -> Shape:
        batch, queries, heads, _ = self.rows_first(self.query).shape
        return batch, heads, queries

    @property
    def statistics_shape(self) -> Shape:
        """Each query saves a reference score, and the reciprocal of its softmax's sum."""
        batch, heads, queries = self.lse_shape
        return batch, heads, 2, queries

    def check(self) -> None:
        """Checks the tensors."""
        query, key, value = map(self.rows_first, self[:3])
        operands.check_heads(query, key, value)
        if key.shape[0] != query.shape[0]:
            raise ValueError(
                f"key must have query's batch of {query.shape[0]}, not {key.shape[0]}."
            )
        sequences = operands.count_sequences(query, self.query_offsets, self.key_offsets)
        operands.check_slopes_and_sinks(self.slopes, self.sinks, sequences, query.shape[2])
        self._check_masks((*self.lse_shape, key.shape[1]))
        if self.seed is not None:
            checks.check("seed", self.seed, (torch.int64,))
            if self.seed.numel() != 1:
                raise ValueError(f"seed must be one int64, not {tuple(self.seed.shape)} of them.")

    def _check_masks(self, scores: Shape) -> None:
        if self.query_offsets is not None and not (self.mask is None and self.key_mask is None):
            raise ValueError("Packed sequences take no mask; pass either it or the offsets.")
        shape, why = (scores[0], scores[3]), "which is [batch, keys]"
        operands.check_exactly("key_mask", self.key_mask, shape, (torch.bool,), why)
        if self.mask is None:
            return
        checks.check("mask", self.mask, operands.MASK_DTYPES)
        if not checks.broadcasts(self.mask.shape, scores):
            raise ValueError(
                f"mask must broadcast to [batch, heads, queries, keys], which is {scores}, and "
                f"{tuple(self.mask.shape)} does not."
            )

    def check_saved(self, output: Any, statistics: Any, output_grad: Any) -> None:
        """Checks what the backward pass takes besides. An lse may stand for the statistics."""
        for name, tensor in (("output", output), ("output_grad", output_grad)):
            why = "which is query's with value's head size"
            operands.check_exactly(name, tensor, self.output_shape, (self.query.dtype,), why)
        checks.check("lse", statistics, (torch.float32,))
        if statistics.shape != self.statistics_shape:
            why = "which is [batch, heads, queries]"
            operands.check_exactly("lse", statistics, self.lse_shape, (torch.float32,), why)

    def for_kernels(self) -> FlashArgs:
        """Checks everything, and returns it with the kernels' axes and conventions."""
        self.check()
        mask, dropout = self.mask, operands.checked_dropout(self.dropout)
        while mask is not None and mask.dim() < 4:
            mask = mask.unsqueeze(0)
        if dropout and self.seed is None:
            raise ValueError("With dropout, seed must be the one that the forward pass draws from.")
        return FlashArgs(
            query=self.rows_first(self.query),
            key=self.rows_first(self.key),
            value=self.rows_first(self.value),
            mask=mask,
            key_mask=self.key_mask,
            query_offsets=self.query_offsets,
            key_offsets=self.key_offsets,
            slopes=self.slopes,
            sinks=self.sinks,
            seed=self.seed if dropout else None,
            scale=operands.scale_for(self.query, self.scale),
            left=operands.reach(self.left),
            right=operands.reach(self.right),
            is_top_left=self.is_top_left,
            softcap=operands.checked_softcap(self.softcap),
            dropout=dropout,
            deterministic=self.deterministic,
        )
