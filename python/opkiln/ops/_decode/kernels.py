"""Plans kernels/decode: RoPE, KV cache update and attention for one new token a sequence."""

from typing import Any

import torch

from opkiln._core.dtypes import DTYPE_CODES, DTYPES, ceil_div
from opkiln._core.kernel import Kernel
from opkiln._core.plan import Plan
from opkiln._core.symbols import larger
from opkiln._core.tensor_spec import TensorSpec

_TABLE_DTYPES = DTYPE_CODES | {torch.bool: 3}


def kernel_for(plan: Plan, dtype: torch.dtype, head_size: int) -> Kernel | None:
    """Returns None if torch must attend instead."""
    if plan.gpu is None:
        return None
    kernel = plan.kernel("decode", f"decode_{DTYPES[dtype]}")
    return kernel if head_size <= kernel.geometry["max_head_size"] else None


def _per_head(plan: Plan, table: TensorSpec | None) -> dict[str, Any] | None:
    """Returns a PerHeadArray. The first two dimensions are the sequences and the heads, or 1."""
    if table is None:
        return None
    if table.dtype not in _TABLE_DTYPES:  # A mask may use integers for booleans.
        table = plan.dense(table, torch.float32 if table.is_floating_point() else torch.bool)
    elif table.is_lazy or table.stride(-1) != 1:
        table = plan.dense(table)
    return {
        "address": table,
        "sequence_stride": table.stride(0) * (table.size(0) > 1),
        "head_stride": table.stride(1) * (table.size(1) > 1),
        "dtype": _TABLE_DTYPES[table.dtype],
    }


def attend(
    plan: Plan,
    kernel: Kernel,
    token: TensorSpec,
    output: TensorSpec,
    heads: int,
    scale: float,
    window: int | None,
    mask: TensorSpec | None,
    rotation: Any,
    cache: Any,
) -> None:
    """Writes the token's attention, and fills the last position of `cache`. Shapes are checked.

    `rotation` is None or RopeTables, and `cache` is a KVCache, both of TensorSpecs.
    """
    sequences, key_heads, length, head_size = cache.keys.shape
    cosines, sines, pairs, is_interleaved = rotation or (None, None, 0, False)
    columns_in_lane = kernel.geometry["columns_in_lane"]
    busy_lanes = ceil_div(head_size, columns_in_lane)
    plan.launch(
        kernel,
        sequences * heads,
        token=plan.dense(token),
        output=output,
        keys=cache.keys,
        values=cache.values,
        head_stride=cache.keys.stride(1),
        mask=_per_head(plan, mask),
        cosines=_per_head(plan, cosines),
        sines=_per_head(plan, sines),
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        padded_size=busy_lanes * columns_in_lane,
        lanes=1 << (busy_lanes - 1).bit_length(),
        first=0 if window is None else larger(length - window, 0),
        past=length - 1,
        pairs=pairs,
        is_interleaved=is_interleaved,
        scale=scale,
    )
