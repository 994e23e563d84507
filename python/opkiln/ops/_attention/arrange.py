"""Plans the launch that repacks the biases and indexes the layout: kernels/attention/arrange.h."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opkiln._core.dtypes import DTYPE_CODES, ceil_div
from opkiln._core.plan import WIDEST_ACCESS, Plan
from opkiln._core.symbols import larger
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._attention.args import PANEL, AttentionArgs

# The jobs of the `Arrange` struct. Those by key are for scores that have a row for each key.
_JOBS = "mask", "pairs", "pairs_by_key", "visits", "visits_by_key"


class _Job(NamedTuple):
    """A job's fields, but for the address to which it writes, and the shape of what it writes."""

    fields: dict[str, Any]
    batches: int
    heads: int
    size: int  # The elements for each batch and head.
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.batches * self.heads * self.size * self.dtype.itemsize

    def result(self, address: TensorSpec) -> dict[str, Any]:
        """Returns an `Arranged` struct."""
        return {
            "address": address,
            "batch_stride": self.heads * self.size * (self.batches != 1),
            "head_stride": self.size * (self.heads != 1),
        }


def _distinct(bias: TensorSpec, dim: int) -> int:
    """Returns a dimension's size, or 1 if it is expanded."""
    return larger(bias.size(dim) * (bias.stride(dim) != 0), 1)


def _bias_fields(
    bias: TensorSpec, blocks: int, inner: int, rows: int, columns: int, dtype: torch.dtype
) -> dict[str, Any]:
    """Returns an `ArrangeBias` struct for a bias that broadcasts to four dimensions."""
    names = "outer_stride", "inner_stride", "row_stride", "column_stride"
    strides = (step * (size != 1) for size, step in zip(bias.shape, bias.strides, strict=True))
    return {
        "blocks": blocks,
        "source": bias,
        **dict(zip(names, strides, strict=True)),
        "inner": inner,
        "rows": rows,
        "columns": columns,
        "source_dtype": DTYPE_CODES[bias.dtype],
        "dtype": DTYPE_CODES[dtype],
    }


def _mask_job(bias: TensorSpec, shape: Sequence[int], threads: int) -> _Job:
    batches, sequences, *_, keys = shape
    blocks = batches * sequences * ceil_div(keys, threads)
    fields = _bias_fields(bias, blocks, sequences, 1, keys, torch.float32)
    return _Job(fields, batches, 1, sequences * ceil_div(keys, PANEL) * PANEL, torch.float32)


def _pairs_job(bias: TensorSpec, rows: int, columns: int, dtype: torch.dtype) -> _Job:
    batches, heads = _distinct(bias, 0), _distinct(bias, 1)
    panels = ceil_div(rows, PANEL) * ceil_div(columns, PANEL)
    fields = _bias_fields(bias, batches * heads * panels, heads, rows, columns, dtype)
    return _Job(fields, batches, heads, panels * PANEL**2, dtype)


def _visits_job(layout: TensorSpec, rows: int, columns: int, block_size: int) -> _Job:
    """Each panel of rows gets a list of the panels that it attends to, after their count."""
    heads, lists = layout.size(0), ceil_div(rows, PANEL)
    fields = {
        "blocks": heads * lists,
        "layout": layout,
        **dict(zip(("head_stride", "row_stride", "column_stride"), layout.strides, strict=True)),
        "rows": rows,
        "columns": columns,
        "block_size": block_size,
    }
    return _Job(fields, 1, heads, lists * (1 + ceil_div(columns, PANEL)), torch.int32)


def _jobs(plan: Plan, args: AttentionArgs, by_key: bool, threads: int) -> dict[str, _Job]:
    mask_bias, pair_bias = (
        plan.dense(bias) if bias and bias.is_lazy else bias
        for bias in (args.mask_bias, args.pair_bias)
    )
    jobs, (queries, keys), dtype = {}, args.pair_shape[-2:], args.query.dtype
    if mask_bias:
        jobs["mask"] = _mask_job(mask_bias.select(2, 0), args.mask_shape, threads)
    if pair_bias:
        pairs = pair_bias.select(1, 0)
        jobs["pairs"] = _pairs_job(pairs, queries, keys, dtype)
        if by_key:
            jobs["pairs_by_key"] = _pairs_job(pairs.transpose(2, 3), keys, queries, dtype)
    if layout := args.layout:
        jobs["visits"] = _visits_job(layout, queries, keys, args.block_size)
        if by_key:
            transposed = layout.transpose(1, 2)
            jobs["visits_by_key"] = _visits_job(transposed, keys, queries, args.block_size)
    return jobs


class Arranged(NamedTuple):
    """The fields of the `Attention` struct that one pass takes from here."""

    mask_bias: TensorSpec | None = None
    pair_bias: dict[str, Any] | None = None
    visits: dict[str, Any] | None = None


def arrange(plan: Plan, args: AttentionArgs, *, by_key: bool) -> tuple[Arranged, Arranged]:
    """Returns the fields for scores with a row for each query, and if `by_key`, for each key.

    It takes one allocation and one launch, or neither if there is no bias and no layout.
    """
    kernel = plan.kernel("attention", "attention_arrange")
    if not (jobs := _jobs(plan, args, by_key, kernel.threads)):
        return Arranged(), Arranged()
    sizes = [ceil_div(job.nbytes, WIDEST_ACCESS) * WIDEST_ACCESS for job in jobs.values()]
    memory, starts = plan.new((sum(sizes),), torch.uint8), itertools.accumulate(sizes, initial=0)
    parts = {name: memory.select(0, start) for name, start in zip(jobs, starts, strict=False)}
    fields = {name: {**job.fields, "arranged": parts[name]} for name, job in jobs.items()}
    blocks = sum(each["blocks"] for each in fields.values())
    plan.launch(kernel, blocks, **{name: fields.get(name) for name in _JOBS})

    results = {name: job.result(parts[name]) for name, job in jobs.items()}
    return (
        Arranged(parts.get("mask"), results.get("pairs"), results.get("visits")),
        Arranged(parts.get("mask"), results.get("pairs_by_key"), results.get("visits_by_key")),
    )
