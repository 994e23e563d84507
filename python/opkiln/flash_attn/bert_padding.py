"""Moves tokens between a padded batch and the packed form that the varlen functions take.

These compute with torch, take any dtype, and are differentiable. Finding the tokens of a mask makes
the host wait for the GPU.
"""

import torch
from torch import Tensor
from torch.nn import functional

from opkiln._core import checks

__all__ = [
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]

_INDICES = (torch.int32, torch.int64)


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Picks rows.

    Args:
        input: `[rows, ...]`.
        indices: int32 or int64, `[picked]`.

    Returns:
        `input[indices]`.

    Raises:
        TypeError: `indices` has another dtype.
    """
    checks.check("indices", indices, _INDICES)
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Spreads rows among rows of zeros.

    Args:
        values: `[picked, ...]`.
        indices: int32 or int64, `[picked]`: where each row goes.
        first_axis_dim: The number of rows in the result.

    Returns:
        A tensor `[first_axis_dim, ...]`.

    Raises:
        TypeError: `indices` has another dtype.
    """
    checks.check("indices", indices, _INDICES)
    zeros = values.new_zeros((first_axis_dim, *values.shape[1:]))
    return zeros.index_copy_(0, indices.long(), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding.

    Args:
        hidden_states: `[tokens, ...]`.
        indices: As `unpad_input` returned them.
        batch: The number of rows in the padded batch.
        seqlen: Their length.

    Returns:
        A tensor `[batch, seqlen, ...]`.

    Raises:
        TypeError: `indices` is neither int32 nor int64.
    """
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return torch.unflatten(rows, 0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of a padded batch end to end.

    Args:
        hidden_states: `[batch, length, ...]`.
        attention_mask: `[batch, length]`: true or 1 for a token, and false or 0 for padding.
        unused_mask: Marks, in the same way, further places to keep.

    Returns:
        The packed tensor `[tokens, ...]`, each token's index in the flattened batch, `cu_seqlens`,
        the longest length as an integer, and each row's count of tokens in `attention_mask` alone.

    Raises:
        ValueError: A mask has another shape.
    """
    _check_mask("attention_mask", attention_mask, hidden_states)
    is_kept = is_used = attention_mask.bool()
    if unused_mask is not None:
        _check_mask("unused_mask", unused_mask, hidden_states)
        is_kept = is_used | unused_mask.bool()
    return *_packed(hidden_states, is_kept, is_kept.sum(1)), is_used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Packs a batch in which each row holds several sequences, and then padding.

    Args:
        hidden_states: `[batch, length, ...]`.
        attention_mask_in_length: `[batch, length]`: the lengths of each row's sequences, and then
            zeros.

    Returns:
        The first four results of `unpad_input`.

    Raises:
        ValueError: `attention_mask_in_length` has another shape.
    """
    lengths = attention_mask_in_length
    _check_mask("attention_mask_in_length", lengths, hidden_states)
    is_kept = torch.arange(lengths.size(1), device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, is_kept, lengths[lengths != 0])


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} must have the shape {tuple(hidden_states.shape[:2])}, with an entry for each "
            f"token of hidden_states, not {tuple(mask.shape)}."
        )


def _packed(
    hidden_states: Tensor, is_kept: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = is_kept.flatten().nonzero().squeeze(1)
    lengths = functional.pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
