"""Attention's dropout mask, drawn by torch with the bits of kernels/dropout/mask.h."""

import torch
from torch import Tensor

_GOLDEN = 0x9E3779B9
_WORD = 2**32 - 1


def _times(word: Tensor, factor: int) -> Tensor:
    """Multiplies modulo 2^32. As a signed word, the factor cannot overflow an int64."""
    return word * (factor - 2**32 if factor >= 2**31 else factor) & _WORD


def _mix(word: Tensor, key: Tensor) -> Tensor:
    word = word & _WORD
    word = _times(word ^ word >> 16, 0x85EBCA6B)
    word = _times(word ^ word >> 13 ^ key, 0xC2B2AE35)
    return word ^ word >> 16


def kept(seed: Tensor, dropout: float, sequences: range, shape: tuple[int, int, int]) -> Tensor:
    """Returns the mask of these sequences, each of `shape`: `[heads, queries, keys]`."""
    heads, queries, keys = shape
    low, high = seed.reshape(()) & _WORD, seed.reshape(()) >> 32 & _WORD
    indices = torch.arange(sequences.start * heads, sequences.stop * heads, device=seed.device)
    inner_keys = _mix(indices.view(len(sequences), heads, 1, 1) + low, high)
    rows, columns = (torch.arange(each, device=seed.device) for each in (queries, keys))
    positions = _times(rows, _GOLDEN)[:, None] + columns
    hashes = _mix(positions + _mix(inner_keys + high, low), inner_keys)
    return hashes >= (min(round(dropout * 2**32), _WORD) if dropout < 1 else 2**32)


def dropout_mask(
    seed: Tensor, dropout: float, batch: int, heads: int, queries: int, keys: int
) -> Tensor:
    """Returns bool `[batch, heads, queries, keys]`, true where `attention` keeps a probability.

    For packed sequences, `batch` counts them, and each mask starts at its first query and key.
    """
    return kept(seed, dropout, range(batch), (heads, queries, keys))
