"""Attention by torch, for tensors that are on no GPU. It stores the scores, in float32.

Inside, every tensor has its heads before its length. The statistics are in natural units.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opkiln._core.masking import UNBOUNDED
from opkiln.ops._flash import dropped
from opkiln.ops._flash.kernels import FlashArgs


def spans(offsets: Tensor, length: int) -> list[slice]:
    """Returns each sequence's rows. Like the kernels, it keeps bad offsets inside the tensor."""
    return list(itertools.starmap(slice, itertools.pairwise(offsets.clamp(0, length).tolist())))


def slopes_of(slopes: Tensor | None, sequence: int) -> Tensor | None:
    return slopes if slopes is None or slopes.dim() == 1 else slopes[sequence]


class _Part(NamedTuple):
    """The whole of a dense batch, or one of the packed sequences."""

    args: FlashArgs
    sequences: range
    rows: slice
    columns: slice


def _parts(args: FlashArgs) -> Iterator[_Part]:
    """Yields those that have a query."""
    if args.query_offsets is None:
        yield _Part(args, range(len(args.query)), slice(None), slice(None))
        return
    all_rows = spans(args.query_offsets, args.query.size(1))
    all_columns = spans(args.key_offsets, args.key.size(1))
    for at, (rows, columns) in enumerate(zip(all_rows, all_columns, strict=True)):
        if rows.start < rows.stop:
            one = args._replace(
                query=args.query[:, rows],
                key=args.key[:, columns],
                value=args.value[:, columns],
                slopes=slopes_of(args.slopes, at),
            )
            yield _Part(one, range(at, at + 1), rows, columns)


def _wide(tensor: Tensor, heads: int) -> Tensor:
    """Returns float32 `[batch, heads, length, size]`, with a key head for each query head."""
    wide, group = tensor.transpose(1, 2).float(), heads // tensor.size(2)
    return wide if group == 1 else wide.repeat_interleave(group, 1)


def _scores(args: FlashArgs, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the scores, and the derivative of the soft cap if there is one."""
    scores, cap_grad = (query @ key.mT).mul_(args.scale), None
    if args.softcap:
        cap_grad = 1 - scores.div_(args.softcap).tanh_().square()
        scores *= args.softcap
    queries, keys = scores.shape[2:]
    rows, columns = (torch.arange(each, device=scores.device) for each in (queries, keys))
    ahead = columns - rows[:, None] - (0 if args.is_top_left else keys - queries)
    if args.slopes is not None:
        scores -= args.slopes[..., None, None] * ahead.abs()
    if args.mask is not None and args.mask.dtype == torch.bool:
        scores.masked_fill_(~args.mask, -torch.inf)
    elif args.mask is not None:
        scores += args.mask
    if args.key_mask is not None:
        scores.masked_fill_(~args.key_mask[:, None, None], -torch.inf)
    if args.left != UNBOUNDED:
        scores.masked_fill_(ahead < -args.left, -torch.inf)
    if args.right != UNBOUNDED:
        scores.masked_fill_(ahead > args.right, -torch.inf)
    return scores, cap_grad


def _after_dropout(part: _Part, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Takes tensors with the shape of the scores."""
    if not (dropout := part.args.dropout):
        return tensors
    _, heads, queries, keys = tensors[0].shape
    is_kept = dropped.kept(part.args.seed, dropout, part.sequences, (heads, queries, keys))
    factors = is_kept.float().mul_(1 / (1 - dropout) if dropout < 1 else 0.0)
    return tuple(each * factors for each in tensors)


def _without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


def forward(args: FlashArgs, output: Tensor, lse: Tensor | None, statistics: Tensor | None) -> None:
    batch, queries, heads, _ = args.query.shape
    shape = batch, heads, queries
    references, sums = (output.new_zeros(shape, dtype=torch.float32) for _ in range(2))
    sinks = references.new_full((heads,), -torch.inf) if args.sinks is None else args.sinks.float()
    output.zero_()
    with _without_autocast(output):
        for part in _parts(args):
            query, key, value = (_wide(each, heads) for each in part.args[:3])
            scores, _ = _scores(part.args, query, key)
            logits = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
            largest = logits.amax(3, keepdim=True)
            largest.masked_fill_(largest == -torch.inf, 0.0)
            total = logits.sub_(largest).exp_().sum(3, keepdim=True)
            (weights,) = _after_dropout(part, logits[..., :-1] / total.clamp(min=1.0))
            output[:, part.rows] = (weights @ value).transpose(1, 2)
            references[..., part.rows], sums[..., part.rows] = largest[..., 0], total[..., 0]
    if lse is not None:
        torch.add(references, sums.log(), out=lse)
    if statistics is not None:
        torch.stack([references, torch.where(sums == 0, 0.0, 1 / sums)], 2, out=statistics)


def backward(
    args: FlashArgs,
    output: Tensor,
    statistics: Tensor,
    output_grad: Tensor,
    query_grad: Tensor,
    key_grad: Tensor,
    value_grad: Tensor,
    mask_grad: Tensor | None,
    sink_grad: Tensor | None,
) -> None:
    """The probabilities come from the statistics, which may be of more keys than these."""
    heads, key_heads = args.query.size(2), args.key.size(2)
    references, reciprocals = statistics.unsqueeze(4).unbind(2)
    upstream = _wide(output_grad, heads)
    deltas = (upstream * _wide(output, heads)).sum(3, keepdim=True)

    def of_key_heads(grad: Tensor) -> Tensor:
        return torch.unflatten(grad, 1, (key_heads, heads // key_heads)).sum(2).transpose(1, 2)

    def shares(logits: Tensor, rows: slice) -> Tensor:
        factors = reciprocals[:, :, rows]
        return torch.where(factors == 0, 0.0, (logits - references[:, :, rows]).exp_() * factors)

    for each in (query_grad, key_grad, value_grad):
        each.zero_()
    with _without_autocast(output):
        for part in _parts(args):
            query, key, value = (_wide(each, heads) for each in part.args[:3])
            scores, cap_grad = _scores(part.args, query, key)
            probabilities, grad = shares(scores, part.rows), upstream[:, :, part.rows]
            weights, probability_grads = _after_dropout(part, probabilities, grad @ value.mT)
            score_grads = probabilities * (probability_grads - deltas[:, :, part.rows])
            if mask_grad is not None:
                mask_grad.copy_(score_grads.sum_to_size(mask_grad.shape))
            score_grads *= args.scale if cap_grad is None else args.scale * cap_grad
            query_grad[:, part.rows] = (score_grads @ key).transpose(1, 2)
            key_grad[:, part.columns] = of_key_heads(score_grads.mT @ query)
            value_grad[:, part.columns] = of_key_heads(weights.mT @ grad)
    if sink_grad is not None:
        sink_shares = shares(args.sinks.float()[:, None, None], slice(None))
        sink_grad.copy_(-(sink_shares * deltas).sum((0, 2, 3)))
