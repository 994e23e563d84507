"""Attention over the paged KV cache, by atoms: runs of one sequence's new tokens.

An atom is eight int32: the address of its sequence's list of blocks, in two; its first row; its
queries; the blocks and the keys that its last query sees; its first query's position; and a spare.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from opkiln._core import checks, in_place, scalars
from opkiln._core.dtypes import DTYPES, ceil_div
from opkiln._core.plan import Plan
from opkiln._core.planning import planned_with_keywords
from opkiln._core.symbols import smaller
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops import _buffers
from opkiln.deepspeed._ops.ragged_device_ops import metadata
from opkiln.ops import _attention, _flash, _ragged

_ADDRESS, _FIRST_ROW, _QUERIES, _FIRST_POSITION, _WORDS = 0, 2, 3, 6, 8


def build_atoms(
    atoms: Tensor,
    batch_metadata: Tensor,
    seq_metadata: Tensor,
    kv_ptrs: Tensor,
    q_block_size: int,
    kv_block_size: int,
) -> int:
    """Cuts each sequence's new tokens into atoms, on the host, and returns how many there are."""
    _buffers.check("atoms", atoms, metadata.INT32, atoms=None, words=_WORDS)
    _buffers.check("kv_ptrs", kv_ptrs, metadata.INT64, sequences=None)
    metadata.sequences(batch_metadata, seq_metadata)
    most = scalars.integer("q_block_size", q_block_size)
    page_size = scalars.integer("kv_block_size", kv_block_size)
    if min(most, page_size) < 1:
        raise ValueError(f"The block sizes must be positive, not {most} and {page_size}.")
    count, rows = int(batch_metadata[1]), []
    addresses = kv_ptrs[:count, None].contiguous().view(torch.int32).tolist()
    for address, (first, new, seen, _) in zip(
        addresses, seq_metadata[:count].tolist(), strict=True
    ):
        for start in range(0, new, most):
            queries = min(most, new - start)
            keys = seen + start + queries
            pages = ceil_div(keys, page_size)
            rows.append([*address, first + start, queries, pages, keys, seen + start, 0])
    if len(rows) > len(atoms):
        raise ValueError(f"The batch makes {len(rows)} atoms, but atoms has room for {len(atoms)}.")
    atoms[: len(rows)] = torch.tensor(rows, dtype=torch.int32).view(-1, _WORDS)
    return len(rows)


def attend(
    plan: Plan,
    output: TensorSpec,
    tensors: tuple[TensorSpec, TensorSpec, TensorSpec],
    pages: Sequence[TensorSpec],
    scale: float,
    window: tuple[int | None, int | None],
) -> None:
    """Takes what `_flash.attend_to_pages` does, but the queries and the output are matrices."""
    query, keys, values = tensors
    size = keys.size(3)
    query, output = (
        each.unflatten(1, (query.size(1) // size, size)).unsqueeze(0) for each in (query, output)
    )
    _flash.attend_to_pages(plan, (query, keys, values), pages, scale, window, output)


@planned_with_keywords
def flash_attn_by_atoms(
    plan: Plan,
    out: TensorSpec,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    attention_atoms: TensorSpec,
    softmax_scale: float,
    is_causal: bool,
) -> None:
    """The atoms must follow one another, as `build_atoms` makes them. Other rows become zeros."""
    _buffers.check("attention_atoms", attention_atoms, metadata.INT32, atoms=None, words=_WORDS)
    _buffers.check("q", q, DTYPES, tokens=None, width=None)
    _buffers.check("out", out, (q.dtype,), tokens=q.size(0), width=q.size(1))
    _buffers.check("k", k, (q.dtype,), blocks=None, block_size=None, kv_heads=None, head_size=None)
    checks.check_shape("v", v, k.shape, "like k")
    if k.numel() == 0 or q.size(1) % k.size(3):
        raise ValueError(f"k must have heads that divide q's {q.size(1)} columns, not {k.shape}.")
    if out.numel() * attention_atoms.numel() == 0:
        return
    atoms, (blocks, page_size) = plan.dense(attention_atoms), k.shape[:2]
    columns = _FIRST_ROW, _QUERIES, _FIRST_POSITION, _ADDRESS
    runs = _ragged.Runs(*(atoms.select(1, each) for each in columns))
    # The host does not know the lengths, but no sequence has more blocks than the cache.
    most_pages = smaller(blocks, _attention.MAX_LENGTH // page_size)
    pages = _ragged.list_pages(plan, runs, page_size, most_pages)
    with in_place.writing(plan, (q, k, v), elementwise=False, out=out) as (written,):
        target = plan.aligned(written)
        attend(plan, target, (q, k, v), pages, softmax_scale, (None, 0 if is_causal else None))
        if target is not written:
            plan.copy(written, target)
