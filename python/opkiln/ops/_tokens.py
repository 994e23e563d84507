"""Gathers tokens from a batch of sequences, or scatters them back, for random-LTD."""

import torch
from torch import Tensor

from opkiln._core.row_launch import RowKernels
from opkiln._placement import Placement

INDEX_DTYPES = (torch.int32, torch.int64)

_MOVE = RowKernels("tokens", "move_tokens", "TokenMove", dtypes=(), reduces=False)
_MAX_INDEX = 2**31 - 1


def as_int32(indices: Tensor) -> Tensor:
    """Returns the indices as contiguous int32. An index that was out of range still is."""
    if indices.dtype == torch.int64:
        indices = indices.clamp(-1, _MAX_INDEX).int()
    return indices.contiguous()


def has_dense_tokens(sequences: Tensor) -> bool:
    is_lazy = sequences.is_neg() or sequences.is_conj()
    return (sequences.stride(2) == 1 or sequences.size(2) == 1) and not is_lazy


def move(
    place: Placement | None, all: Tensor, chosen: Tensor, positions: Tensor, *, scatters: bool
) -> None:
    """Copies tokens from `all` to `chosen`, or back if `scatters`. The shapes have been checked.

    Both tensors are [batch, tokens, channels], with contiguous channels.
    """
    batch, chosen_length, channels = chosen.shape
    if all.size(1) > _MAX_INDEX:
        raise ValueError(f"A sequence may have 2^31 - 1 tokens, not {all.size(1)}.")
    positions, size = as_int32(positions), chosen.itemsize
    _MOVE.launch(
        place,
        batch * chosen_length,
        channels * size,
        (),
        (),
        *(all.data_ptr(), all.stride(0) * size, all.stride(1) * size),
        *(chosen.data_ptr(), chosen.stride(0) * size, chosen.stride(1) * size),
        *(positions.data_ptr(), all.size(1), chosen_length, scatters),
    )
