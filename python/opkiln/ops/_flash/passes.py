"""Plans attention's two passes on checked arguments: by the kernels, or off a GPU by torch."""

import math
from typing import Any

import torch
from torch import Tensor

from opkiln._core import checks
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._attention import zero
from opkiln.ops._flash import fallback, kernels, padding
from opkiln.ops._flash.kernels import FlashArgs


def is_empty(plan: Plan, query: TensorSpec, key: TensorSpec, query_offsets: Any) -> bool:
    """Whether there is no score. It first refuses a dtype that the device lacks kernels for."""
    if plan.gpu is not None:
        checks.dtype_name("query", query)
    has_no_sequence = query_offsets is not None and query_offsets.numel() == 1
    return bool((query.numel() == 0) | (key.numel() == 0) | has_no_sequence)


def see_nothing(
    plan: Plan, sinks: TensorSpec | None, output: TensorSpec, lse: TensorSpec | None
) -> None:
    """Writes the results of queries that have no keys."""
    zero(plan, output)
    if lse and sinks:
        plan.copy(lse, sinks.unsqueeze(1))
    elif lse:
        plan.call(Tensor.fill_, lse, -math.inf)


def _padded(plan: Plan, args: FlashArgs) -> FlashArgs:
    query, key, value = (padding.padded(plan, each) for each in args[:3])
    return args._replace(query=query, key=key, value=value)


def forward(
    plan: Plan,
    args: FlashArgs,
    output: TensorSpec,
    lse: TensorSpec | None,
    statistics: TensorSpec | None,
) -> None:
    if is_empty(plan, args.query, args.key, args.query_offsets):
        see_nothing(plan, args.sinks, output, lse)
        zero(plan, statistics)
    elif plan.gpu is None:
        plan.call(fallback.forward, args, output, lse, statistics)
    else:
        with padding.writing(plan, output) as (target,):
            kernels.forward(plan, _padded(plan, args), target, lse, statistics)


def _write_statistics(lse: Tensor, unit: float, statistics: Tensor) -> None:
    has_keys = ~lse.isinf()
    torch.stack([torch.where(has_keys, lse * unit, 0.0), has_keys.float()], 2, out=statistics)


def _statistics(plan: Plan, saved: TensorSpec) -> TensorSpec:
    """With an lse for its reference score, a softmax's sum is 1. The kernels count in log2."""
    if saved.dim() == 4:
        return plan.dense(saved)
    batch, heads, queries = saved.shape
    statistics = plan.new((batch, heads, 2, queries), torch.float32)
    plan.call(_write_statistics, saved, 1.0 if plan.gpu is None else math.log2(math.e), statistics)
    return statistics


def backward(
    plan: Plan,
    args: FlashArgs,
    saved: tuple[TensorSpec, TensorSpec],
    output_grad: TensorSpec,
    grads: list[TensorSpec],
    wanted: tuple[bool, bool],
) -> tuple[TensorSpec | None, TensorSpec | None]:
    """Writes the gradients of query, key and value, and returns those of the mask and the sinks.

    `saved` has the output, and the statistics or an lse. `wanted` says which of the two to return.
    """
    has_no_score = is_empty(plan, args.query, args.key, args.query_offsets)
    if has_no_score or plan.gpu is None:
        mask_grad = plan.new_like(args.mask) if wanted[0] else None
        sink_grad = plan.new_like(args.sinks) if wanted[1] else None
        if has_no_score:
            zero(plan, *grads, mask_grad, sink_grad)
        else:
            given = saved[0], _statistics(plan, saved[1]), output_grad
            plan.call(fallback.backward, args, *given, *grads, mask_grad, sink_grad)
        return mask_grad, sink_grad
    output, output_grad = (padding.padded(plan, each) for each in (saved[0], output_grad))
    saved = output, _statistics(plan, saved[1])
    with padding.writing(plan, *grads) as targets:
        return kernels.backward(plan, _padded(plan, args), saved, output_grad, targets, wanted)
