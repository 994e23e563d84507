"""Plans attention for packed queries over a paged KV cache, as one step of a larger plan."""

from collections.abc import Sequence

import torch

from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._flash import cache_fallback, kernels, operands, padding
from opkiln.ops._flash.kernels import CacheArgs


def attend_to_pages(
    plan: Plan,
    tensors: tuple[TensorSpec, TensorSpec, TensorSpec],
    pages: Sequence[TensorSpec],
    scale: float,
    window: tuple[int | None, int | None],
    output: TensorSpec,
) -> None:
    """Writes `output`, which is a dense [1, tokens, heads, size] like the queries.

    `tensors` has the queries, and the keys and values as [pages, page size, key heads, size].
    `pages` has the block table, the queries' offsets and each sequence's count of keys.
    """
    operands.check_heads(*tensors)
    if padding.is_needed(output):
        raise ValueError(f"The head size must be a multiple of 8, not {output.size(3)}.")
    (table, offsets, lengths), (left, right) = pages, map(operands.reach, window)
    absent = dict.fromkeys(("cache_index", "left_padding", "key_offsets", "slopes", "sinks"))
    args = CacheArgs(
        *tensors,
        lengths=lengths,
        block_table=table,
        query_offsets=offsets,
        appended=0,
        scale=operands.number("scale", scale),
        left=left,
        right=right,
        softcap=0.0,
        splits=0,
        **absent,
    )
    if plan.gpu is None:
        lse = plan.new((1, output.size(2), output.size(1)), torch.float32)
        plan.call(cache_fallback.attend, args, output, lse)
    else:
        kernels.attend_to_cache(plan, args, output, None)
