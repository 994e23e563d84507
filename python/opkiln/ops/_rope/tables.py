"""The tables of angles that the kernels for generation take, and their rotation in torch."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor


class RopeTables(NamedTuple):
    """The cosines and sines of each token's angles, and how a head's columns pair up."""

    # Both tables are [sequences or 1, tokens, pairs or more], with dense rows.
    cosines: Tensor
    sines: Tensor
    pairs: int
    is_interleaved: bool  # A pair is two neighbours, as in GPT-J, and not `pairs` apart.


@functools.cache  # None is ever dropped, as a captured graph may hold its address.
def frequencies(pairs: int, base: float, device: torch.device) -> Tensor:
    return (base ** (torch.arange(pairs, dtype=torch.float64) / -pairs)).float().to(device)


def tables_at(positions: Tensor, columns: int, base: float, is_interleaved: bool) -> RopeTables:
    """Returns the tables for `positions` [sequences or 1, tokens], to rotate `columns` columns."""
    if columns <= 0 or columns % 2:
        raise ValueError(f"rotary_dim must be even and positive, not {columns}.")
    angles = positions[..., None] * frequencies(columns // 2, base, positions.device)
    return RopeTables(angles.cos(), angles.sin(), columns // 2, is_interleaved)


def check(rotation: RopeTables, sequences: int, tokens: int, head_size: int) -> None:
    if 2 * rotation.pairs > head_size:
        raise ValueError(
            f"rotary_dim must be at most the head size of {head_size}, not {2 * rotation.pairs}."
        )
    for table in rotation[:2]:
        shape = table.shape
        if shape[:-1] not in ((1, tokens), (sequences, tokens)) or shape[2] < rotation.pairs:
            raise ValueError(
                f"The positions must be for {sequences} sequences of {tokens} tokens, not "
                f"{tuple(shape[:-1])}."
            )


def apply_rope(heads: Tensor, rotation: RopeTables) -> Tensor:
    """Returns a rotated copy of `heads` [sequences, tokens, heads, head_size], rounded once."""
    pairs = rotation.pairs
    cosines, sines = (table[:, :, None, :pairs].float() for table in rotation[:2])
    if rotation.is_interleaved:
        firsts, seconds = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        firsts, seconds = slice(0, pairs), slice(pairs, 2 * pairs)
    x, y, result = heads[..., firsts], heads[..., seconds], heads.clone()
    torch.addcmul(x * cosines, y, sines, value=-1, out=result[..., firsts])
    torch.addcmul(y * cosines, x, sines, out=result[..., seconds])
    return result
