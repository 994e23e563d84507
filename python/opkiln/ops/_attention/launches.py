"""Chooses each pass's kernel and grid, and fills in the `Attention` struct that they share."""

from typing import Any

from opkiln._core import checks
from opkiln._core.dtypes import ceil_div
from opkiln._core.kernel import Kernel
from opkiln._core.masking import UNBOUNDED
from opkiln._core.plan import Plan
from opkiln._core.symbols import larger
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._attention import warpgroups
from opkiln.ops._attention.problem import (
    Problem,
    divisor_struct,
    heads_struct,
    numbers_struct,
    readable,
)

# The compiled head sizes. A smaller head runs as the next one up, and a larger one in pieces.
_HEAD_SIZES = 16, 32, 64, 128, 256
_FEWER_HEAD_SIZES = {"cached_forward": (64, 128, 256), "pair_grads": (16, 32, 64)}

# The heads whose blocks run together may stream so many bytes, which most L2 caches hold.
_CACHED_BYTES = 16 << 20

# The fields that only some passes use.
_OPTIONAL = {
    **dict.fromkeys(("pair_bias", "visits", "lse", "statistics", "cache", "splits", "deltas")),
    **dict.fromkeys(("output_grad", "query_grad", "key_grad", "value_grad")),
    **dict.fromkeys(("grid", "key_bias_grad", "query_sums", "pair_sums")),
    **dict.fromkeys(("stops_at_cap", "query_panels"), 0),
}


class Launches:
    """The launches of one call. Each takes `fields`, and any more that it is given."""

    def __init__(
        self, plan: Plan, problem: Problem, output: TensorSpec, statistics: TensorSpec | None
    ) -> None:
        self.plan, self.problem = plan, problem
        self._warpgroups = warpgroups.Launcher(plan)
        self._dtype = checks.dtype_name("query", problem.query)
        batches, _, queries, heads, _ = problem.query.shape
        slopes, sinks = (each and each.unsqueeze(-1) for each in (problem.slopes, problem.sinks))
        numbers = {"key_bias": problem.key_bias, "slopes": slopes, "sinks": sinks}
        options = "left", "right", "is_top_left", "scale", "softcap", "lowest_bias", "dropout"
        self.fields: dict[str, Any] = _OPTIONAL | {
            "batches": batches,
            "sequences": problem.sequences,
            "heads": heads,
            "queries": queries,
            "keys": problem.key.size(2),
            "group": problem.group,
            "query_offsets": problem.query_offsets and plan.dense(problem.query_offsets),
            "key_offsets": problem.key_offsets and plan.dense(problem.key_offsets),
            **{name: getattr(problem, name) for name in options},
            "query": heads_struct(readable(plan, problem.query)),
            "key": heads_struct(readable(plan, problem.key)),
            "value": heads_struct(readable(plan, problem.value)),
            "output": heads_struct(output),
            **{name: each and numbers_struct(plan, each) for name, each in numbers.items()},
            "statistics": statistics,
            "padded_queries": statistics.size(-1) if statistics else 0,
        }

    def _name(self, name: str, prefix: str = "") -> str:
        *smaller_ones, largest = _FEWER_HEAD_SIZES.get(name, _HEAD_SIZES)
        compiled = next((each for each in smaller_ones if self.problem.size <= each), largest)
        return f"attention_{prefix}{name}_{self._dtype}_{compiled}"

    def _best_name(self, name: str) -> str:
        """Names the pass's kernel for warpgroups, if the GPU has one that suits the problem."""
        plan, special = self.plan, None
        if plan.gpu and plan.has_kernel("attention", candidate := self._name(name, "warpgroup_")):
            kernel = plan.kernel("attention", candidate)
            special = warpgroups.pass_for(name, kernel, self.problem, plan.gpu.processors)
        return self._name(special, "warpgroup_") if special else self._name(name)

    def has_plain(self, name: str) -> bool:
        return self.problem.is_plain and self.plan.has_kernel("attention", self._best_name(name))

    def kernel(self, name: str) -> Kernel:
        return self.plan.kernel("attention", self._best_name(name))

    def kernel_for_any_size(self, name: str) -> Kernel:
        return self.plan.kernel("attention", f"attention_{name}_{self._dtype}")

    def count_panels(self, kernel: Kernel, rows: int) -> int:
        """Packed sequences are numbered as `Segments` in kernels/attention/place.h has it."""
        if self.problem.query_offsets:
            return rows // kernel.geometry["panel"] + self.problem.sequences + 2
        return ceil_div(rows, kernel.geometry["panel"])

    def count_heads(self, by_group: bool) -> int:
        """Returns the heads in the whole grid."""
        batches, sequences, _, heads, _ = self.problem.query.shape
        return batches * sequences * (self.problem.key.size(3) if by_group else heads)

    def _heads_in_round(self, heads: int) -> int:
        """Where panels differ in their work, long ones of several heads go ahead of short ones."""
        problem = self.problem
        keys = ceil_div(problem.key.size(2), problem.sequences if problem.key_offsets else 1)
        head_bytes = (problem.key.size(4) + problem.value.size(4)) * 2 * keys
        most = larger(_CACHED_BYTES // head_bytes * problem.has_band, 1)
        return ceil_div(heads, ceil_div(heads, most))

    def _short_rows(self, kernel: Kernel) -> int:
        """The host cannot sort packed sequences by length, but short panels can wait to the end."""
        problem = self.problem
        if not problem.query_offsets or self.fields["cache"] or "step" not in kernel.geometry:
            return 0
        return problem.key.size(2) // problem.sequences // 2 * (problem.right != UNBOUNDED)

    def launch(self, kernel: Kernel, panels: int, by_group: bool, parts: int, **more: Any) -> None:
        problem, heads = self.problem, self.count_heads(by_group)
        in_round = self._heads_in_round(heads)
        short_rows = self._short_rows(kernel)
        blocks_in_round = in_round * panels * (1 + (short_rows > 0))
        divisors = {
            "parts": parts,
            "blocks_in_round": blocks_in_round,
            "heads_in_round": in_round,
            "heads_in_sequence": (problem.key if by_group else problem.query).size(3),
            "sequences": problem.sequences,
            "group": problem.group,
        }
        grid = {name: divisor_struct(each) for name, each in divisors.items()}
        counts = {"panels": panels, "heads": heads, "short_rows": short_rows}
        fields = self.fields | {"grid": {**grid, **counts}} | more
        self.start(kernel, ceil_div(heads, in_round) * blocks_in_round * parts, fields)

    def start(self, kernel: Kernel, places: int, fields: dict[str, Any]) -> None:
        """A portable kernel has a block for each place."""
        if "resident_blocks" in kernel.geometry:
            self._warpgroups.launch(kernel, places, fields)
        else:
            self.plan.launch(kernel, places, **fields)

    def by_query(self, kernel: Kernel, **more: Any) -> None:
        panels = self.count_panels(kernel, self.problem.query.size(2))
        self.launch(kernel, panels, False, kernel.geometry["parts"], **more)

    def by_key(self, kernel: Kernel, **more: Any) -> None:
        panels = self.count_panels(kernel, self.problem.key.size(2))
        self.launch(kernel, panels, True, kernel.geometry["parts"], **more)
