"""Launches kernels/decode: RoPE, KV cache update and attention for one new token a sequence."""

import torch
from torch import Tensor

from opkiln._core import checks, launch
from opkiln._core.dtypes import DTYPE_CODES, DTYPES, ceil_div
from opkiln._placement import Placement
from opkiln.ops._decode.kv_cache import PACKET, KVCache
from opkiln.ops._rope import RopeTables

MAX_HEAD_SIZE = 256

_THREADS = 512
_TABLE_DTYPES = DTYPE_CODES | {torch.bool: 3}
_ABSENT = (0, 0, 0, 0)


def _with_dense_rows(table: Tensor) -> Tensor:
    return table if table.stride(-1) == 1 and not table.is_neg() else checks.dense(table)


def _fields(table: Tensor | None) -> tuple[int, int, int, int]:
    """Returns a Table's fields. `table`'s first two dimensions are sequences and heads, or 1."""
    if table is None:
        return _ABSENT
    shape, strides = table.shape, table.stride()
    sequence_stride, head_stride = strides[0] * (shape[0] > 1), strides[1] * (shape[1] > 1)
    return table.data_ptr(), sequence_stride, head_stride, _TABLE_DTYPES[table.dtype]


def attend(
    place: Placement,
    token: Tensor,
    heads: int,
    scale: float,
    window: int | None,
    mask: Tensor | None,
    rotation: RopeTables | None,
    cache: KVCache,
) -> Tensor:
    """Returns the token's attention, and fills the last position of `cache`. Shapes are checked."""
    token = checks.dense(token)
    sequences, key_heads, length, head_size = cache.keys.shape
    output = token.new_empty((sequences, 1, heads * head_size))
    mask = None if mask is None else _with_dense_rows(mask)
    cosines, sines = (None, None) if rotation is None else map(_with_dense_rows, rotation[:2])
    fields = (
        *(token.data_ptr(), output.data_ptr(), cache.keys.data_ptr(), cache.values.data_ptr()),
        cache.keys.stride(1),
        *(*_fields(mask), *_fields(cosines), *_fields(sines)),
        *(heads, key_heads, head_size, cache.keys.stride(2)),
        1 << (ceil_div(head_size, PACKET) - 1).bit_length(),
        *(0 if window is None else max(length - window, 0), length - 1),
        *((0, 0) if rotation is None else rotation[2:]),
        scale,
    )
    name = f"decode_{DTYPES[token.dtype]}"
    launch.on_gpu(place, name, sequences * heads, _THREADS, "Decode", fields)
    return output
