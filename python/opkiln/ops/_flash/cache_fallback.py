"""Attention over a KV cache by torch, one sequence at a time, for tensors that are on no GPU."""

import torch
from torch import Tensor

from opkiln.ops import _rope
from opkiln.ops._flash import fallback
from opkiln.ops._flash.cache_args import CacheCall
from opkiln.ops._flash.kernels import CacheArgs, FlashArgs


def _places(
    args: CacheArgs | CacheCall, sequence: int, begin: int, end: int
) -> tuple[Tensor, Tensor]:
    """Returns the caches' first two indices for those of the positions that they have room for."""
    rows, table = args.key_cache.size(1), args.block_table
    end = min(end, rows if table is None else rows * table.size(1))
    positions = torch.arange(max(end, 0), device=args.key_cache.device)[max(begin, 0) :]
    if table is not None:
        outer = table[sequence, positions // rows].long()
    else:
        entry = sequence if args.cache_index is None else int(args.cache_index[sequence])
        outer = torch.full_like(positions, entry)
    return outer, positions % rows


def _rotated(call: CacheCall, heads: Tensor, advances: bool) -> Tensor:
    steps = torch.arange(heads.size(1), device=heads.device) * advances
    positions = (call.lengths[:, None] + steps).clamp(0, len(call.cos) - 1)
    tables = call.cos[positions], call.sin[positions]
    return _rope.apply_rope(heads, _rope.RopeTables(*tables, call.cos.size(1), call.is_interleaved))


def append(call: CacheCall, rotated_query: Tensor | None, queries_advance: bool) -> None:
    key, value = call.key.clone(), call.value.clone()  # They may be views of the caches.
    if rotated_query is not None:
        rotated_query.copy_(_rotated(call, call.query, queries_advance))
        key = _rotated(call, key, True)
    for sequence, length in enumerate(call.lengths.clamp(min=0).tolist()):
        outer, inner = _places(call, sequence, length, length + key.size(1))
        # Servers pad a batch with rows whose page is -1, which must not overwrite another's keys.
        (rows,) = torch.where((outer >= 0) & (outer < len(call.key_cache)))
        call.key_cache[outer[rows], inner[rows]] = key[sequence, rows]
        call.value_cache[outer[rows], inner[rows]] = value[sequence, rows]


def attend(args: CacheArgs, output: Tensor, lse: Tensor) -> None:
    batch, queries, _, _ = args.query.shape
    if args.query_offsets is not None:
        parts = [(0, rows) for rows in fallback.spans(args.query_offsets, queries)]
        ends = (args.lengths if args.key_offsets is None else args.key_offsets.diff()).tolist()
    else:
        parts = [(each, slice(None)) for each in range(batch)]
        lengths = [torch.iinfo(torch.int32).max] * batch
        ends = lengths if args.lengths is None else args.lengths.clamp(min=0).tolist()
    output.zero_()
    lse.fill_(-torch.inf)
    for sequence, ((entry, rows), end) in enumerate(zip(parts, ends, strict=True)):
        begin = 0 if args.left_padding is None else int(args.left_padding[sequence])
        outer, inner = _places(args, sequence, begin, end + args.appended)
        places = outer.clamp(0, len(args.key_cache) - 1), inner
        one = FlashArgs(
            query=args.query[None, entry, rows],
            key=args.key_cache[places][None],
            value=args.value_cache[places][None],
            mask=None,
            key_mask=None,
            query_offsets=None,
            key_offsets=None,
            slopes=fallback.slopes_of(args.slopes, sequence),
            sinks=args.sinks,
            seed=None,
            scale=args.scale,
            left=args.left,
            right=args.right,
            is_top_left=False,
            softcap=args.softcap,
            dropout=0.0,
            deterministic=True,
        )
        fallback.forward(one, output[None, entry, rows], lse[None, entry, :, rows], None)
