"""Puts flash attention's arguments to the planners of kernels/attention."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops import _attention, _dropout
from opkiln.ops._attention import Cache, Problem

# With so few queries, reading the keys takes longer than the products do.
_MOST_DECODED_QUERIES = 8
_WIDEST_HEAD_WITHOUT_CACHE = 32
# The kernels clamp a sink to this, so that it stays finite in base 2.
_LARGEST_SINK = 2.0**125


class FlashArgs(NamedTuple):
    """The checked arguments of `attention`. Its mask has four dimensions."""

    query: Any
    key: Any
    value: Any
    mask: Any
    key_mask: Any
    query_offsets: Any
    key_offsets: Any
    slopes: Any
    sinks: Any
    seed: Any
    scale: float
    left: int
    right: int
    is_top_left: bool
    softcap: float
    dropout: float
    deterministic: bool


class CacheArgs(NamedTuple):
    """Those of `attend_to_cache`, once `appended` new keys are in the cache."""

    query: Any
    key_cache: Any
    value_cache: Any
    lengths: Any
    cache_index: Any
    left_padding: Any
    block_table: Any
    query_offsets: Any
    key_offsets: Any
    slopes: Any
    sinks: Any
    appended: int
    scale: float
    left: int
    right: int
    softcap: float
    splits: int


def _problem(args: FlashArgs | CacheArgs) -> Problem:
    """The batch is the kernels' sequences, as those can share a bias."""
    query, key, value = (each.unsqueeze(0) for each in args[:3])
    return Problem(
        query,
        key,
        value,
        args.scale,
        query_offsets=args.query_offsets,
        key_offsets=args.key_offsets,
        slopes=args.slopes,
        sinks=args.sinks,
        left=args.left,
        right=args.right,
        softcap=args.softcap,
    )


def _masked_problem(plan: Plan, args: FlashArgs) -> Problem:
    return (
        _problem(args)
        ._replace(
            key_bias=args.key_mask and args.key_mask.unsqueeze(1).unsqueeze(0),
            is_top_left=args.is_top_left,
            dropout=_dropout.randomness(plan, args.seed, args.dropout) if args.dropout else None,
            deterministic=args.deterministic,
        )
        .masked(args.mask)
    )


def _is_decoding(problem: Problem, has_backward: bool) -> bool:
    # A backward pass must repeat the scores' last bits, and has narrower kernels for small heads.
    if has_backward and problem.query.size(4) <= _WIDEST_HEAD_WITHOUT_CACHE:
        return False
    if problem.pair_bias or problem.dropout or problem.query_offsets:
        return False
    is_shared = not problem.key_bias or (problem.key_bias.size(2) == 1) | (problem.group == 1)
    return bool((problem.query.size(2) <= _MOST_DECODED_QUERIES) & is_shared)


def forward(
    plan: Plan,
    args: FlashArgs,
    output: TensorSpec,
    lse: TensorSpec | None,
    statistics: TensorSpec | None,
) -> None:
    problem, output = _masked_problem(plan, args), output.unsqueeze(0)
    if _is_decoding(problem, statistics is not None):
        _attention.attend_in_splits(plan, problem, Cache(), (output, statistics, lse))
    else:
        _attention.forward(plan, problem, output, statistics, lse)


def _sum_into(total: Tensor, terms: Tensor) -> None:
    total.copy_(terms.sum_to_size(total.shape))


def _write_sink_terms(terms: Tensor, deltas: Tensor, statistics: Tensor, sinks: Tensor) -> None:
    """Each query adds its sink's weight times -delta to the sink's gradient."""
    peaks, normalizers = statistics.unbind(2)
    logits = sinks.float().clamp(max=_LARGEST_SINK)[:, None] * math.log2(math.e)
    weights = (logits - peaks).exp2_().mul_(normalizers)
    # Rows outside every packed sequence have no weight, and may hold anything.
    torch.where(normalizers == 0, weights.new_zeros(()), -weights * deltas, out=terms)


def _write_row_grad(grad: Tensor, sink_terms: Tensor) -> None:
    """To raise all of a row's scores is to lower its sink."""
    _sum_into(grad, -sink_terms.unsqueeze(3))


def backward(
    plan: Plan,
    args: FlashArgs,
    saved: tuple[TensorSpec, TensorSpec],
    output_grad: TensorSpec,
    grads: list[TensorSpec],
    wanted: tuple[bool, bool],
) -> tuple[TensorSpec | None, TensorSpec | None]:
    """Takes what `passes.backward` does, with statistics in `saved`."""
    problem, (output, statistics) = _masked_problem(plan, args), saved
    mask_grad = plan.new_like(args.mask) if wanted[0] else None
    sink_grad = plan.new_like(args.sinks) if wanted[1] else None
    batch, queries, heads, _ = args.query.shape
    is_by_row = mask_grad is not None and bool(mask_grad.size(3) == 1)
    by_key = by_pair = None
    if mask_grad and not is_by_row and mask_grad.size(2) == 1:
        by_key = plan.new((heads, batch, 1, args.key.size(1)), torch.float32)
    elif mask_grad and not is_by_row:
        by_pair = mask_grad.unsqueeze(0)

    query, key, value = (each.unsqueeze(0) for each in grads)
    given = output.unsqueeze(0), statistics, output_grad.unsqueeze(0)
    deltas = _attention.backward(
        plan, problem, *given, _attention.Grads(query, key, value, by_key, by_pair)
    )
    if by_key:
        plan.call(_sum_into, mask_grad, by_key.transpose(0, 1))
    if args.sinks and (sink_grad or is_by_row):
        terms = plan.new((batch, heads, queries), torch.float32)
        plan.call(_write_sink_terms, terms, deltas.select(0, 0), statistics, args.sinks)
        if sink_grad:
            plan.call(_sum_into, sink_grad.unsqueeze(1), terms)
        if is_by_row:
            plan.call(_write_row_grad, mask_grad, terms)
    elif is_by_row:
        _attention.zero(plan, mask_grad)
    return mask_grad, sink_grad


def _cache(args: CacheArgs) -> Cache:
    return Cache(args.lengths, args.left_padding, args.cache_index, args.block_table, args.appended)


def attend_to_cache(
    plan: Plan, args: CacheArgs, output: TensorSpec, lse: TensorSpec | None
) -> None:
    results = output.unsqueeze(0), None, lse
    _attention.attend_in_splits(plan, _problem(args), _cache(args), results, args.splits)


def append(
    plan: Plan,
    args: CacheArgs,
    key: TensorSpec,
    value: TensorSpec,
    rotation: _attention.Rotation | None,
) -> None:
    problem = _problem(args)
    tokens = problem.query, key.unsqueeze(0), value.unsqueeze(0)
    _attention.append(plan, tokens, (problem.key, problem.value), _cache(args), rotation)
