"""Plans a launch of Hopper's own main loop: kernels/attention/warpgroups."""

from typing import Any

import torch

from opkiln._core.kernel import Kernel
from opkiln._core.plan import Plan
from opkiln._core.symbols import smaller
from opkiln.ops._attention.problem import UNBOUNDED, Problem

# Shorter sequences would leave most of a tile empty.
SHORTEST = 65
# A tall panel pays with this many queries, if there are enough for two rounds of blocks.
SHORTEST_FOR_TALL_PANELS = 1024
TALL_ROWS_PER_PROCESSOR = 512
_LARGEST_HEAD_WITH_ONLY_BIASES = 32

# warpgroups/arguments.h says how these bound a packed sequence.
_MAPPED_ROWS = 2**30
_WRAPPING_STRIDE = 2**64 // 2 // _MAPPED_ROWS


def _has_only_biases(problem: Problem) -> bool:
    is_wide = problem.pair_dtype != problem.query.dtype
    return not (problem.softcap or problem.slopes or problem.dropout or is_wide)


def _is_tall(problem: Problem, processors: int) -> bool:
    if problem.query_offsets or problem.query.size(4) != 64:
        return False
    is_long = (problem.query.size(2) >= SHORTEST_FOR_TALL_PANELS) & (problem.left == UNBOUNDED)
    return bool(is_long & (problem.query.numel() >= 64 * TALL_ROWS_PER_PROCESSOR * processors))


def pass_for(name: str, problem: Problem, processors: int) -> str | None:
    """Returns the pass on warpgroups that should do a portable one's work, if any should."""
    if problem.layout and not name.startswith("sparse_"):
        return None
    if problem.size <= _LARGEST_HEAD_WITH_ONLY_BIASES and not _has_only_biases(problem):
        return None
    rows = smaller(problem.query.size(2), problem.key.size(2))
    if rows < SHORTEST * (problem.sequences if problem.query_offsets else 1):
        return None
    return "tall_forward" if name == "plain_forward" and _is_tall(problem, processors) else name


def _tensor_map(
    job: dict[str, Any], name: str, box_rows: int, box_columns: int
) -> dict[str, Any] | None:
    """Takes the `Heads` struct of that name in `job`, if the pass has it."""
    if (heads := job[name]) is None:
        return None
    tensor, row_stride = heads["address"], heads["row_stride"]
    batches, sequences, rows, head_count, columns = tensor.shape
    axes = {
        "rows": (rows, row_stride),
        "third": (head_count, heads["head_stride"]),
        "fourth": (sequences, heads["sequence_stride"]),
        "fifth": (batches, heads["batch_stride"]),
    }
    if job["query_offsets"]:
        axes |= {
            "rows": (_MAPPED_ROWS, row_stride),
            "fourth": (rows + 1, row_stride),
            "fifth": (_MAPPED_ROWS + 1, _WRAPPING_STRIDE - row_stride),
        }
    return {
        "address": tensor,
        "columns": columns,
        **{axis: {"size": size, "stride": stride} for axis, (size, stride) in axes.items()},
        "box_rows": box_rows,
        "box_columns": box_columns,
    }


def launch(
    plan: Plan, kernel: Kernel, places: int, by_key: bool, problem: Problem, job: dict[str, Any]
) -> None:
    """`job` has the fields of an `Attention` struct, whose grid numbers so many `places`."""
    assert plan.gpu is not None
    geometry = kernel.geometry
    in_panel = ("key", "value") if by_key else ("query", "output_grad")
    maps = {
        name: _tensor_map(
            job, name, geometry["panel" if name in in_panel else "step"], geometry["box_columns"]
        )
        for name in ("query", "key", "value", "output_grad")
    }
    blocks = smaller(places, geometry["resident_blocks"] * plan.gpu.processors)
    # Zeroing a counter takes a launch, which pays only where the places differ in their work.
    is_uneven = problem.layout or problem.query_offsets or problem.has_band
    counter = plan.zeros((1,), torch.int32) if is_uneven and places > blocks else None
    plan.launch(kernel, blocks, **maps, job=job, places=places, blocks=blocks, counter=counter)
