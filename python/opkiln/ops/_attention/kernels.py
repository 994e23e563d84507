"""Plans FlashAttention-2's passes: kernels/attention on a GPU, and torch elsewhere."""

from typing import Any, NamedTuple

import torch

from opkiln._core import checks
from opkiln._core import kernel as kernels
from opkiln._core.dtypes import DTYPE_CODES, ceil_div
from opkiln._core.plan import Plan
from opkiln._core.symbols import smaller
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._attention import fallback
from opkiln.ops._attention.args import MAX_HEAD_SIZE, PANEL, AttentionArgs
from opkiln.ops._attention.arrange import Arranged, arrange

# The compiled head sizes. A smaller head runs as the next one up.
_HEAD_SIZES = 16, 32, 64, MAX_HEAD_SIZE
_SMALLEST_HEAD_WITH_DROPOUT = kernels.geometry("attention_arrange")["smallest_head_with_dropout"]
# `pair_grads` gets this many blocks for each processor, so that few idle while the last ones run.
_BLOCKS_PER_PROCESSOR = 8


class Grads(NamedTuple):
    """Where the backward pass writes. The first three have aligned, dense rows.

    A bias's is None, or is contiguous in any float dtype with as many elements as `mask_shape` or
    `pair_shape`.
    """

    query: TensorSpec
    key: TensorSpec
    value: TensorSpec
    mask_bias: TensorSpec | None
    pair_bias: TensorSpec | None


class _Sums(NamedTuple):
    """The fields of the `Attention` struct that only the backward passes use, to write to."""

    query_grad: dict[str, Any] | None = None
    key_grad: dict[str, Any] | None = None
    value_grad: dict[str, Any] | None = None
    deltas: TensorSpec | None = None
    mask_grad: TensorSpec | None = None
    pair_grad: TensorSpec | None = None
    chunks: int = 0


def _heads(tensor: TensorSpec) -> dict[str, Any]:
    """Returns a `Heads` struct."""
    names = "batch_stride", "sequence_stride", "row_stride", "head_stride"
    return {"address": tensor, **dict(zip(names, tensor.strides[:4], strict=True))}


class _Passes:
    """Launches the passes of one call, which share most of their `Attention` struct."""

    def __init__(
        self,
        plan: Plan,
        args: AttentionArgs,
        output: TensorSpec,
        statistics: TensorSpec | None,
        output_grad: TensorSpec | None,
        sums: _Sums,
        dropout: dict[str, Any] | None,
    ) -> None:
        batches, sequences, queries, heads, size = args.query.shape
        smallest = _SMALLEST_HEAD_WITH_DROPOUT if dropout else 0
        compiled_size = next(each for each in _HEAD_SIZES if smallest <= each and size <= each)
        self._plan, self._heads = plan, batches * heads
        self._suffix = f"{checks.dtype_name('query', args.query)}_{compiled_size}"
        self._fields = {
            "batches": batches,
            "sequences": sequences,
            "heads": heads,
            "queries": queries,
            "keys": args.key.size(2),
            "head_size": size,
            "scale": args.scale,
            "query": _heads(plan.aligned(args.query)),
            "key": _heads(plan.aligned(args.key)),
            "value": _heads(plan.aligned(args.value)),
            "output_grad": output_grad and _heads(plan.aligned(output_grad)),
            "dropout": dropout,
            "output": output,
            "statistics": statistics,
            **sums._asdict(),
        }

    def launch(self, name: str, panels: int, arranged: Arranged) -> None:
        """Launches a pass that has `panels` for each batch and head."""
        kernel = self._plan.kernel("attention", f"attention_{name}_{self._suffix}")
        blocks = self._heads * panels * kernel.geometry["blocks_in_panel"]
        self._plan.launch(kernel, blocks, **self._fields, **arranged._asdict())


def _zero(plan: Plan, *tensors: TensorSpec | None) -> None:
    for tensor in filter(None, tensors):
        plan.call(torch.Tensor.zero_, tensor)


def forward(
    plan: Plan,
    args: AttentionArgs,
    output: TensorSpec,
    statistics: TensorSpec | None,
    dropout: dict[str, Any] | None = None,
) -> None:
    """Writes `output`, and the softmax `statistics` for a backward pass. Both are contiguous.

    `dropout` is a `Randomness` struct, and needs a GPU.
    """
    if args.is_empty:
        _zero(plan, output, statistics)
    elif plan.gpu is None:
        plan.call(fallback.forward, args, output, statistics)
    else:
        _, sequences, queries, _, _ = args.query.shape
        passes = _Passes(plan, args, output, statistics, None, _Sums(), dropout)
        by_query, _ = arrange(plan, args, by_key=False)
        passes.launch("forward", sequences * ceil_div(queries, PANEL), by_query)


def _parts_of(plan: Plan, total: TensorSpec | None, count: int) -> TensorSpec | None:
    """Allocates `count` partial sums of `total`, which serves for one such if it is float32."""
    if total is None or (total.dtype == torch.float32 and count == 1):
        return total
    return plan.new((count, total.numel()), torch.float32)


def _add_up(plan: Plan, **sums: tuple[TensorSpec | None, TensorSpec | None]) -> None:
    """Takes the parts and the total of each job in the `AddUp` struct."""
    kernel = plan.kernel("attention", "attention_add_up")
    jobs: dict[str, dict[str, Any]] = {
        name: {
            "blocks": ceil_div(total.numel(), kernel.geometry["totals_in_block"]),
            "parts": parts,
            "size": total.numel(),
            "count": parts.size(0),
            "dtype": DTYPE_CODES[total.dtype],
            "total": total,
        }
        for name, (parts, total) in sums.items()
        if parts and total and parts is not total
    }
    if jobs:
        blocks = sum(job["blocks"] for job in jobs.values())
        plan.launch(kernel, blocks, **{name: jobs.get(name) for name in sums})


def backward(
    plan: Plan,
    args: AttentionArgs,
    output: TensorSpec,
    statistics: TensorSpec,
    output_grad: TensorSpec,
    grads: Grads,
    dropout: dict[str, Any] | None = None,
) -> None:
    """Writes `grads`. Those of the biases are summed in float32, and only then rounded."""
    if args.is_empty:
        _zero(plan, *grads)
        return
    if plan.gpu is None:
        plan.call(fallback.backward, args, output_grad, *grads)
        return
    batches, sequences, queries, heads, _ = args.query.shape
    down, across = ceil_div(queries, PANEL), ceil_div(args.key.size(2), PANEL)
    wanted_blocks = _BLOCKS_PER_PROCESSOR * plan.gpu.processors
    chunks = smaller(ceil_div(wanted_blocks, batches * heads * down * across), sequences)
    sums = _Sums(
        query_grad=_heads(grads.query),
        key_grad=_heads(grads.key),
        value_grad=_heads(grads.value),
        deltas=plan.new((batches, sequences, heads, down * PANEL), torch.float32),
        mask_grad=_parts_of(plan, grads.mask_bias, heads),
        pair_grad=_parts_of(plan, grads.pair_bias, chunks),
        chunks=chunks,
    )
    if args.layout:
        _zero(plan, sums.pair_grad)  # No block writes what the layout leaves out.
    output, statistics = (plan.aligned(plan.dense(each)) for each in (output, statistics))
    passes = _Passes(plan, args, output, statistics, output_grad, sums, dropout)
    by_query, by_key = arrange(plan, args, by_key=True)
    passes.launch("query_grads", sequences * down, by_query)
    passes.launch("key_grads", sequences * across, by_key)
    if grads.pair_bias:
        passes.launch("pair_grads", chunks * down * across, by_query)
    _add_up(plan, mask=(sums.mask_grad, grads.mask_bias), pair=(sums.pair_grad, grads.pair_bias))
