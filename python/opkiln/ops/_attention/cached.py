"""Plans attention for a few queries, whose keys are split among blocks and may be in a KV cache."""

from typing import Any, NamedTuple

import torch

from opkiln._core import checks
from opkiln._core.dtypes import ceil_div
from opkiln._core.plan import Plan
from opkiln._core.symbols import larger, smaller
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._attention.launches import Launches
from opkiln.ops._attention.problem import CODES, Problem, divisor_struct, heads_struct, readable

# So many blocks on each processor keep enough loads in flight to fill the memory bus.
_BLOCKS_PER_PROCESSOR = 2
# A grid that the GPU cannot hold at once is cut into so many rounds, to make the last one short.
_ROUNDS = 4
_FEWEST_KEYS_IN_SPLIT = 256
# Once the GPU is full, a split only evens out the tail, and must be longer to pay for `combine`.
_FEWEST_KEYS_IN_LATE_SPLIT = 1024


class Cache(NamedTuple):
    """Where the sequences are in keys and values of [1, entries or pages, rows, heads, size]."""

    lengths: TensorSpec | None = None
    left_padding: TensorSpec | None = None
    cache_index: TensorSpec | None = None
    block_table: TensorSpec | None = None
    appended: int = 0

    def capacity(self, keys: TensorSpec) -> int:
        return keys.size(2) * (self.block_table.size(1) if self.block_table else 1)

    def struct(self, plan: Plan, keys: TensorSpec) -> dict[str, Any]:
        entries = self.block_table or self.cache_index
        return {
            "lengths": self.lengths and plan.dense(self.lengths),
            "left_padding": self.left_padding and plan.dense(self.left_padding),
            "entries": entries and plan.dense(entries),
            "entries_stride": self.block_table.size(1) if self.block_table else 1,
            "entry_count": keys.size(1),
            "appended": self.appended,
            "page": self.block_table and divisor_struct(keys.size(2)),
        }


def _count_splits(blocks: int, keys: int, processors: int) -> int:
    room = _BLOCKS_PER_PROCESSOR * processors
    to_fill = smaller(room // blocks, keys // _FEWEST_KEYS_IN_SPLIT)
    to_even_out = smaller(ceil_div(_ROUNDS * room, blocks), keys // _FEWEST_KEYS_IN_LATE_SPLIT)
    return larger(to_fill + to_even_out * (blocks > room), 1)


def _combine(launches: Launches, output: TensorSpec) -> None:
    kernel, (_, _, queries, heads, size) = launches.kernel_for_any_size("combine"), output.shape
    shared = "splits", "padded_queries", "output", "lse", "statistics"
    launches.plan.launch(
        kernel,
        ceil_div(output.numel(), kernel.geometry["columns_in_block"]),
        chunks=divisor_struct(size // checks.ALIGNMENT),
        queries=divisor_struct(queries),
        heads=divisor_struct(heads),
        rows=output.numel() // size,
        **{name: launches.fields[name] for name in shared},
    )


def attend_in_splits(
    plan: Plan,
    problem: Problem,
    cache: Cache,
    results: tuple[TensorSpec, TensorSpec | None, TensorSpec | None],
    splits: int = 0,
) -> None:
    """Writes the output, and any statistics and lse. With 0 `splits`, their number is chosen.

    There is one batch, and no pair bias, layout or dropout. A group's heads share their key bias.
    """
    assert plan.gpu is not None
    output, statistics, lse = results
    launches, keys = Launches(plan, problem, output, statistics), cache.capacity(problem.key)
    kernel, heads = launches.kernel("cached_forward"), launches.count_heads(True)
    panels = launches.count_panels(kernel, problem.query.size(2) * problem.group)
    splits = splits or _count_splits(heads * panels, keys, plan.gpu.processors)
    # The splits take equal numbers of whole steps, so even a full cache may need fewer of them.
    steps = ceil_div(keys, kernel.geometry["step"])
    splits = ceil_div(steps, ceil_div(steps, splits))
    rows = output.numel() // output.size(4)
    parts: dict[str, Any] = {"count": splits, "outputs": None, "statistics": None}
    if is_split := bool(splits > 1):
        memory = plan.new((splits * (output.numel() + 2 * rows),), torch.float32)
        parts |= {"outputs": memory, "statistics": memory.select(0, splits * output.numel())}
    launches.fields |= {
        "keys": keys,
        "lse": lse,
        "splits": parts,
        "cache": cache.struct(plan, problem.key),
    }
    launches.launch(kernel, panels, True, splits)
    if is_split:
        _combine(launches, output)


class Rotation(NamedTuple):
    cosines: TensorSpec  # [positions, pairs]
    sines: TensorSpec
    is_interleaved: bool
    queries_advance: bool
    rotated_query: TensorSpec


def append(
    plan: Plan,
    tokens: tuple[TensorSpec, TensorSpec, TensorSpec],
    caches: tuple[TensorSpec, TensorSpec],
    cache: Cache,
    rotation: Rotation | None,
) -> None:
    """Writes the keys and values of `tokens` to the caches. All have the axes of a `Problem`'s."""
    query, key, value = (readable(plan, each) for each in tokens)
    kernel = plan.kernel("attention", f"attention_append_{checks.dtype_name('query', query)}")
    _, sequences, queries, heads, _ = query.shape
    in_sequence = 2 * key.size(2) * key.size(3) + (queries * heads if rotation else 0)
    plan.launch(
        kernel,
        ceil_div(sequences * in_sequence, kernel.geometry["heads_in_block"]),
        sequences=sequences,
        queries=queries,
        heads=heads,
        key_heads=key.size(3),
        capacity=cache.capacity(caches[0]),
        query=heads_struct(query),
        rotated_query=rotation and heads_struct(rotation.rotated_query),
        key=heads_struct(key),
        value=heads_struct(value),
        key_cache=heads_struct(caches[0]),
        value_cache=heads_struct(caches[1]),
        cache=cache.struct(plan, caches[0]),
        cosines=rotation and plan.dense(rotation.cosines),
        sines=rotation and plan.dense(rotation.sines),
        positions=rotation.cosines.size(0) if rotation else 0,
        pairs=rotation.cosines.size(1) if rotation else 0,
        angle_dtype=CODES[rotation.cosines.dtype] if rotation else 0,
        is_interleaved=bool(rotation and rotation.is_interleaved),
        queries_advance=bool(rotation and rotation.queries_advance),
    )
