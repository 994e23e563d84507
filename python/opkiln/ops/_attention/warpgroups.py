"""Plans a launch of Hopper's own main loop: kernels/attention/warpgroups."""

from typing import Any

import torch

from opkiln._core.kernel import Kernel
from opkiln._core.masking import UNBOUNDED
from opkiln._core.plan import Plan
from opkiln._core.symbols import smaller
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._attention.problem import Problem

# Shorter sequences would leave most of a tile empty.
SHORTEST = 65
# A tall panel pays with this many queries, if there are enough for two rounds of blocks.
SHORTEST_FOR_TALL_PANELS = 1024
TALL_ROWS_PER_PROCESSOR = 512
_MOST_PASSES = 4


def _has_only_biases(problem: Problem) -> bool:
    is_wide = problem.pair_dtype != problem.query.dtype
    return not (problem.softcap or problem.slopes or problem.dropout or is_wide)


def _is_tall(problem: Problem, processors: int) -> bool:
    if problem.query_offsets or problem.query.size(4) != 64:
        return False
    is_long = (problem.query.size(2) >= SHORTEST_FOR_TALL_PANELS) & (problem.left == UNBOUNDED)
    return bool(is_long & (problem.query.numel() >= 64 * TALL_ROWS_PER_PROCESSOR * processors))


def pass_for(name: str, kernel: Kernel, problem: Problem, processors: int) -> str | None:
    """Takes a pass and its kernel on warpgroups, and returns the one to run there, if any."""
    if problem.layout and not name.startswith("sparse_"):
        return None
    if kernel.geometry["has_only_biases"] and not _has_only_biases(problem):
        return None
    rows = smaller(problem.query.size(2), problem.key.size(2))
    if rows < SHORTEST * (problem.sequences if problem.query_offsets else 1):
        return None
    return "tall_forward" if name == "plain_forward" and _is_tall(problem, processors) else name


def _tensor_map(
    job: dict[str, Any], name: str, box_rows: int, geometry: dict[str, int]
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
        # warpgroups/arguments.h says how these stop a box at a packed sequence's end.
        mapped_rows = geometry["mapped_rows"]
        axes |= {
            "rows": (mapped_rows, row_stride),
            "fourth": (rows + 1, row_stride),
            "fifth": (mapped_rows + 1, 2**64 // tensor.itemsize // mapped_rows - row_stride),
        }
    return {
        "address": tensor,
        "columns": columns,
        **{axis: {"size": size, "stride": stride} for axis, (size, stride) in axes.items()},
        "box_rows": box_rows,
        "box_columns": geometry["box_columns"],
    }


class Launcher:
    """Launches one call's passes. Their blocks take further places from counters, and not in turn,
    because places differ in their work, and another stream's kernels may keep some blocks waiting.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._counters: list[TensorSpec] = []

    def _new_counter(self) -> TensorSpec:
        if not self._counters:  # One launch zeroes enough for every pass.
            counters = self._plan.zeros((_MOST_PASSES, 1), torch.int32)
            self._counters = [counters.select(0, at) for at in range(_MOST_PASSES)]
        return self._counters.pop()

    def launch(self, kernel: Kernel, places: int, job: dict[str, Any]) -> None:
        """`job` has the fields of an `Attention` struct, whose grid numbers so many `places`."""
        plan, geometry = self._plan, kernel.geometry
        assert plan.gpu is not None
        in_panel = ("key", "value") if geometry["is_by_key"] else ("query", "output_grad")
        maps = {
            name: _tensor_map(
                job, name, geometry["panel" if name in in_panel else "step"], geometry
            )
            for name in ("query", "key", "value", "output_grad")
        }
        blocks = smaller(places, geometry["resident_blocks"] * plan.gpu.processors)
        counter = self._new_counter() if places > blocks else None
        plan.launch(kernel, blocks, **maps, job=job, places=places, blocks=blocks, counter=counter)
