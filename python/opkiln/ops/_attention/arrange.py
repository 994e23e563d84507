"""Plans the launch that repacks a pair bias and indexes a layout: kernels/attention/arrange.h."""

import itertools
from typing import Any, NamedTuple

import torch

from opkiln._core import kernel as kernels
from opkiln._core.dtypes import ceil_div
from opkiln._core.kernel import Kernel
from opkiln._core.plan import WIDEST_ACCESS, Plan
from opkiln._core.symbols import larger
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._attention.problem import CODES, Problem, divisor_struct, eager, strides_of

_GEOMETRY = kernels.geometry("attention_arrange")
# A layout is indexed, and a pair bias is padded, in stretches of this many rows and columns.
STRETCH = _GEOMETRY["stretch"]
_TILE = 16

# The jobs of the `Arrange` struct. Those by key are for scores that have a row for each key.
_JOBS = "pairs", "pairs_by_key", "visits", "visits_by_key"


class _Job(NamedTuple):
    """A job's fields, and those of the struct that describes its result, but for the address."""

    fields: dict[str, Any]
    result: dict[str, Any]
    nbytes: int


def _pairs_job(problem: Problem, bias: TensorSpec) -> _Job:
    # What is expanded counts as one.
    shape = [
        larger(size * (step != 0), 1) for size, step in zip(bias.shape, bias.strides, strict=True)
    ]
    batches, sequences, heads, rows, columns = shape
    dtype = problem.pair_dtype
    width = ceil_div(columns, STRETCH) * STRETCH
    size = ceil_div(rows, STRETCH) * STRETCH * width
    count = batches * sequences * heads * size
    fields = {
        "blocks": count // (STRETCH * _TILE),
        "source": bias,
        **strides_of(bias, "batch_", "sequence_", "head_", "row_", "column_"),
        "sequences": sequences,
        "heads": heads,
        "rows": rows,
        "columns": columns,
        "source_dtype": CODES[bias.dtype],
        "dtype": CODES[dtype],
        "lowest": problem.lowest_bias,
    }
    result = {
        "batch_stride": sequences * heads * size * (batches != 1),
        "sequence_stride": heads * size * (sequences != 1),
        "head_stride": size * (heads != 1),
        "tile_row_stride": _TILE * width * (rows != 1),
        "tile_stride": _TILE**2 * (columns != 1),
        "is_float32": dtype == torch.float32,
    }
    return _Job(fields, result, count * dtype.itemsize)


def layout_struct(layout: TensorSpec, block_size: int) -> dict[str, Any]:
    strides = strides_of(layout, "head_", "row_", "column_")
    return {"address": layout, **strides, "block_size": divisor_struct(block_size)}


def _visits_job(layout: TensorSpec, block_size: int, rows: int, columns: int, panel: int) -> _Job:
    heads, lists = layout.size(0), ceil_div(rows, panel)
    words = lists * (1 + 2 * ceil_div(columns, STRETCH))
    fields = {
        "blocks": ceil_div(heads * lists, _GEOMETRY["lists_in_block"]),
        "heads": heads,
        "layout": layout_struct(layout, block_size),
        "rows": rows,
        "columns": columns,
        "panel": panel,
    }
    return _Job(fields, {"head_stride": words * (heads != 1)}, 4 * heads * words)


def _jobs(plan: Plan, problem: Problem, by_query: Kernel, by_key: Kernel | None) -> dict[str, _Job]:
    jobs, queries, keys = {}, problem.query.size(2), problem.key.size(2)
    if problem.pair_bias:
        jobs["pairs"] = _pairs_job(problem, bias := eager(plan, problem.pair_bias))
        if by_key:
            jobs["pairs_by_key"] = _pairs_job(problem, bias.transpose(3, 4))
    if layout := problem.layout:
        size = problem.block_size
        jobs["visits"] = _visits_job(layout, size, queries, keys, by_query.geometry["panel"])
        if by_key:
            transposed, panel = layout.transpose(1, 2), by_key.geometry["panel"]
            jobs["visits_by_key"] = _visits_job(transposed, size, keys, queries, panel)
    return jobs


def arrange(
    plan: Plan, problem: Problem, by_query: Kernel, by_key: Kernel | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns fields of the `Attention` struct for a kernel whose rows are queries, and keys.

    It takes one allocation and one launch, or neither if there is no pair bias and no layout.
    """
    if not (jobs := _jobs(plan, problem, by_query, by_key)):
        return {}, {}
    sizes = [ceil_div(job.nbytes, WIDEST_ACCESS) * WIDEST_ACCESS for job in jobs.values()]
    memory, starts = plan.new((sum(sizes),), torch.uint8), itertools.accumulate(sizes, initial=0)
    parts = {name: memory.select(0, start) for name, start in zip(jobs, starts, strict=False)}
    fields = {name: {**job.fields, "arranged": parts[name]} for name, job in jobs.items()}
    blocks = sum(each["blocks"] for each in fields.values())
    kernel = plan.kernel("attention", "attention_arrange")
    plan.launch(kernel, blocks, **{name: fields.get(name) for name in _JOBS})

    results = {name: {**job.result, "address": parts[name]} for name, job in jobs.items()}
    return (
        {"pair_bias": results.get("pairs"), "visits": results.get("visits")},
        {"pair_bias": results.get("pairs_by_key"), "visits": results.get("visits_by_key")},
    )
