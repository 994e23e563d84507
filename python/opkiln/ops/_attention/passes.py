"""Plans the forward and backward passes of a `Problem` on a GPU.

Tensors that the kernels write have aligned, dense rows. `statistics` and `lse` are contiguous.
"""

from typing import Any, NamedTuple

import torch

from opkiln._core.dtypes import DTYPE_CODES, ceil_div
from opkiln._core.plan import Plan
from opkiln._core.symbols import larger, smaller
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._attention.arrange import arrange, layout_struct
from opkiln.ops._attention.launches import Launches
from opkiln.ops._attention.problem import Problem, heads_struct, readable

_PAIR_BLOCKS_PER_PROCESSOR = 3


class Grads(NamedTuple):
    """Where the backward pass writes. A bias's is None, or is contiguous in any float dtype."""

    query: TensorSpec
    key: TensorSpec
    value: TensorSpec
    # It has the elements of [heads, batches, sequences, keys], or of their sum over the heads.
    key_bias: TensorSpec | None = None
    # [batches, sequences, heads, queries, keys]. Sequences or heads of size 1 are summed over.
    pair_bias: TensorSpec | None = None


def forward(
    plan: Plan,
    problem: Problem,
    output: TensorSpec,
    statistics: TensorSpec | None,
    lse: TensorSpec | None = None,
) -> None:
    launches = Launches(plan, problem, output, statistics)
    plain = "sparse_forward" if problem.layout else "plain_forward"
    kernel = launches.kernel(plain if launches.has_plain(plain) else "forward")
    launches.by_query(kernel, lse=lse, **arrange(plan, problem, kernel)[0])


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


def _count_chunks(squares: int, processors: int) -> int:
    """Each chunk costs a partial sum. Two full rounds of blocks leave few processors idle, and
    where so few chunks cannot fill them, a third round is worth more sums.
    """
    at_once = _PAIR_BLOCKS_PER_PROCESSOR * processors
    return larger(larger(2 * at_once // squares, smaller(3 * at_once // squares, 4)), 1)


def _pair_grads(
    launches: Launches, total: TensorSpec, arranged: dict[str, Any]
) -> TensorSpec | None:
    """Returns the partial sums."""
    plan, problem = launches.plan, launches.problem
    assert plan.gpu is not None
    batches, sequences, heads, queries, keys = total.shape
    kernel = launches.kernel("pair_grads")
    in_matrix = ceil_div(queries, kernel.geometry["panel"]) * ceil_div(
        keys, kernel.geometry["step"]
    )
    squares = batches * sequences * heads * in_matrix
    chunks = smaller(_count_chunks(squares, plan.gpu.processors), problem.sequences // sequences)
    sums = {
        "address": (parts := _parts_of(plan, total, chunks)),
        "chunks": chunks,
        "sequences": sequences,
        "heads": heads,
        "layout": problem.layout and layout_struct(problem.layout, problem.block_size),
    }
    fields = launches.fields | arranged | {"pair_sums": sums, "stops_at_cap": True}
    launches.start(kernel, chunks * squares, fields)
    return parts


def _in_two_passes(launches: Launches, grads: Grads) -> None:
    plan, problem = launches.plan, launches.problem
    kind = "sparse_" if problem.layout and launches.has_plain("sparse_key_grads") else ""
    query_grads, key_grads = (launches.kernel(f"{kind}{each}_grads") for each in ("query", "key"))
    by_query, by_key = arrange(plan, problem, query_grads, key_grads)
    launches.by_query(query_grads, **by_query)
    all_keys = launches.count_heads(False) * problem.key.size(2)
    parts = grads.key_bias and _parts_of(plan, grads.key_bias, all_keys // grads.key_bias.numel())
    if parts and problem.softcap:
        # The bias's gradient is the capped scores', and keeping both would take more registers.
        launches.by_key(key_grads, key_bias_grad=parts, stops_at_cap=True, **by_key)
        launches.by_key(key_grads, **by_key)
    else:
        launches.by_key(key_grads, key_bias_grad=parts, **by_key)
    pair_parts = grads.pair_bias and _pair_grads(launches, grads.pair_bias, by_query)
    _add_up(plan, mask=(parts, grads.key_bias), pair=(pair_parts, grads.pair_bias))


def _with_atomics(launches: Launches) -> None:
    start, query = launches.kernel("start_sums"), launches.problem.query
    panels = launches.count_panels(start, query.size(2))
    shape = launches.count_heads(False), panels * start.geometry["panel"], query.size(4)
    launches.fields |= {
        "query_panels": panels,
        "query_sums": launches.plan.new(shape, torch.float32),
    }
    launches.by_query(start)
    launches.by_key(launches.kernel("fused_grads"))
    launches.by_query(launches.kernel("round_sums"))


def backward(
    plan: Plan,
    problem: Problem,
    output: TensorSpec,
    statistics: TensorSpec,
    output_grad: TensorSpec,
    grads: Grads,
) -> TensorSpec:
    """Writes `grads`. Those of the biases are summed in float32, and only then rounded.

    It returns output . output_grad, as [batches, sequences, heads, queries].
    """
    batches, sequences, queries, heads, _ = problem.query.shape
    launches = Launches(plan, problem, readable(plan, output), plan.dense(statistics))
    launches.fields |= {
        "output_grad": heads_struct(readable(plan, output_grad)),
        "query_grad": heads_struct(grads.query),
        "key_grad": heads_struct(grads.key),
        "value_grad": heads_struct(grads.value),
        "deltas": (deltas := plan.new((batches, sequences, heads, queries), torch.float32)),
    }
    if not (problem.deterministic or problem.layout) and launches.has_plain("fused_grads"):
        _with_atomics(launches)
    else:
        _in_two_passes(launches, grads)
    return deltas
