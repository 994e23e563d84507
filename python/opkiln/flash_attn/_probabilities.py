"""Makes flash-attn's `S_dmask`, with which a test can see what dropout dropped.

The kernels never store a score, so torch computes them again, in memory quadratic in the length.
Each entry is exp(score - the largest score of its row), negated if it was dropped. It is zero where
the query does not see the key. Both lengths are rounded up to a multiple of 128.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from opkiln._core import checks
from opkiln.ops import _dropout, _flash
from opkiln.ops._flash import Window

_ROUNDING = 128
_SMALLEST = 2.0**-24  # An entry that float16 rounded to zero would lose its sign.


class Scoring(NamedTuple):
    """What decides the weights, under the names of `_flash.attention`'s keywords."""

    scale: float | None
    window: Window
    slopes: Tensor | None
    softcap: float
    dropout: float
    seed: Tensor | None


def new_seed(dropout: float, query: Tensor) -> Tensor | None:
    """Draws the seed as attention would, for a caller that needs to know it."""
    checks.check("q", query, None)
    return _dropout.new_keys(1, query.device) if dropout else None


def _get_block_size_n(
    device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool
) -> int:
    """Returns how many keys share a largest score in `S_dmask`, which here is all of them."""
    return 2**30


def of_batch(query: Tensor, key: Tensor, scoring: Scoring) -> Tensor:
    if scoring.seed is None:
        return query.new_empty(0)
    counts = (torch.full((1,), each.size(1), device=query.device) for each in (query, key))
    return _signed_weights(query, key, scoring, scoring.seed, *counts)


def of_packed(
    query: Tensor,
    key: Tensor,
    offsets: tuple[Tensor, Tensor],
    longest: tuple[int | Tensor, int | Tensor],
    scoring: Scoring,
) -> Tensor:
    """Each sequence gets a row of the batch. `offsets` and `longest` are of queries and of keys."""
    if scoring.seed is None:
        return query.new_empty(0)
    query, key = _padded(query, offsets[0], longest[0]), _padded(key, offsets[1], longest[1])
    return _signed_weights(query, key, scoring, scoring.seed, offsets[0].diff(), offsets[1].diff())


def _padded(packed: Tensor, offsets: Tensor, longest: int | Tensor) -> Tensor:
    rows = offsets[:-1, None] + torch.arange(int(longest), device=packed.device)
    with_spare_row = functional.pad(packed.detach(), (0, 0, 0, 0, 0, 1))
    return with_spare_row[rows.clamp(max=packed.size(0))]


def _scores(query: Tensor, key: Tensor, scoring: Scoring) -> Tensor:
    key = key.detach().float().repeat_interleave(query.size(2) // key.size(2), 2)
    scale = query.size(3) ** -0.5 if scoring.scale is None else scoring.scale
    with torch.autocast(query.device.type, enabled=False):
        scores = torch.einsum("bihd,bjhd->bhij", query.detach().float() * scale, key)
    return (scores / scoring.softcap).tanh() * scoring.softcap if scoring.softcap else scores


def _signed_weights(
    query: Tensor,
    key: Tensor,
    scoring: Scoring,
    seed: Tensor,
    query_counts: Tensor,
    key_counts: Tensor,
) -> Tensor:
    scores = _scores(query, key, scoring)
    batch, heads, queries, keys = scores.shape
    rows = torch.arange(queries, device=query.device)[:, None]
    columns = torch.arange(keys, device=query.device)
    query_counts, key_counts = query_counts.view(-1, 1, 1, 1), key_counts.view(-1, 1, 1, 1)
    ahead = columns - (rows + key_counts - query_counts)
    if scoring.slopes is not None:
        scores -= scoring.slopes.detach()[..., None, None] * ahead.abs()

    is_hidden = (rows >= query_counts) | (columns >= key_counts)
    left, right = scoring.window
    if left is not None:
        is_hidden |= ahead < -left
    if right is not None:
        is_hidden |= ahead > right
    if keys:
        scores -= scores.masked_fill_(is_hidden, -math.inf).amax(-1, keepdim=True)
    weights = scores.exp_().clamp_(min=_SMALLEST).to(query.dtype)

    is_kept = _flash.dropout_mask(seed, scoring.dropout, batch, heads, queries, keys)
    signed = torch.where(is_kept, weights, -weights).masked_fill_(is_hidden, 0)
    return functional.pad(signed, (0, -keys % _ROUNDING, 0, -queries % _ROUNDING))
