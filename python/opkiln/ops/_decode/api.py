"""Self-attention over packed queries, keys and values (QKV), with or without a KV cache.

On a GPU, one new token runs kernels/decode, and several in float16 or bfloat16 run
kernels/attention. All else goes to torch's `scaled_dot_product_attention`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from opkiln._core import checks, custom_op
from opkiln._core.dtypes import DTYPES
from opkiln._core.masking import MASKED_SCORE
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import AnyTensor, TensorSpec
from opkiln.ops import _flash, _rope
from opkiln.ops._decode import kernels
from opkiln.ops._decode.kv_cache import KVCache
from opkiln.ops._rope import RopeTables

_MASK_DTYPES = frozenset([*DTYPES, torch.bool])

_Mask = TypeVar("_Mask", Tensor, TensorSpec)


class AttentionConfig(NamedTuple):
    """The numbers of query heads and KV heads, the softmax scale, and which keys a query sees."""

    queries: int
    keys: int  # With GQA, each KV head serves `queries // keys` neighbouring query heads.
    scale: float
    is_causal: bool = False
    window: int | None = None  # A sliding window: the most positions seen, ending at a token.

    def cache_shape(self, packed: AnyTensor) -> tuple[int, int, int, int]:
        """Returns [sequences, KV heads, tokens, head_size] for the keys in `packed`."""
        return self.cache_shape_for(packed.shape)

    def cache_shape_for(self, packed: Sequence[int]) -> tuple[int, int, int, int]:
        """Takes the shape of a QKV that is yet to be computed."""
        queries, keys = self.queries, self.keys
        if queries < 1 or keys < 1 or queries % keys:
            raise ValueError(f"{queries} heads cannot share {keys} keys evenly.")
        parts = queries + 2 * keys
        if len(packed) != 3 or packed[2] % parts or not packed[2]:
            raise ValueError(
                f"The queries, keys and values must be [batch, tokens, {parts} * head size], not "
                f"{tuple(packed)}."
            )
        return packed[0], keys, packed[1], packed[2] // parts


def _broadcasting(mask: _Mask, scores: tuple[int, int, int, int]) -> _Mask:
    """Returns a view of the mask with four dimensions that broadcast to `scores`."""
    checks.check("attention_mask", mask, None)
    given = mask.shape
    while mask.dim() in (2, 3):
        mask = mask.unsqueeze(1)
    if mask.dim() == 4 and mask.size(3) == scores[3] + 1:  # transformers 4 may add a column.
        mask = mask.narrow(3, 0, scores[3])
    shape = mask.shape
    if (
        len(shape) != 4
        or shape[3] != scores[3]
        or shape[0] not in (1, scores[0])
        or shape[1] not in (1, scores[1])
        or shape[2] not in (1, scores[2])
    ):
        raise ValueError(
            f"attention_mask must broadcast to [batch, heads, queries, keys], which is {scores}, "
            f"but is {tuple(given)}."
        )
    return mask


def checked_mask(mask: Tensor | None, scores: tuple[int, int, int, int]) -> Tensor | None:
    """Returns the mask with four dimensions that broadcast to `scores`, boolean or additive.

    The mask may also be [batch, keys] or [batch, queries, keys], and may use integers for booleans.
    """
    if mask is None:
        return None
    mask = _broadcasting(mask, scores)
    if mask.dtype in _MASK_DTYPES:
        return mask
    return mask.float() if mask.is_floating_point() else mask != 0


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a mask as finite numbers to add to the scores.

    A padding token may see only hidden keys, and with -inf or the dtype's least number, torch's
    fused kernels would give its row NaNs that spread.
    """
    if mask.dtype == torch.bool:
        return torch.full_like(mask, MASKED_SCORE, dtype=dtype).masked_fill_(mask, 0.0)
    return mask.clamp(min=MASKED_SCORE).to(dtype)


def masked_positions(
    heads: AttentionConfig, queries: int, keys: int, device: torch.device
) -> Tensor | None:
    """Returns booleans [queries, keys], true where causality or the window hides a key.

    The queries are the last tokens of the sequence. None means that nothing is hidden.
    """
    is_causal = heads.is_causal and queries > 1
    if not is_causal and (heads.window is None or heads.window >= keys):
        return None
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
    if is_causal:
        seen.tril_(keys - queries)
    if heads.window is not None:
        seen.triu_(keys - queries - heads.window + 1)
    return seen.logical_not_()


def _scaled_dot_product(
    query: Tensor, key: Tensor, value: Tensor, heads: AttentionConfig, mask: Tensor | None
) -> Tensor:
    if heads.keys != heads.queries:  # torch's fused kernels take GQA only without a mask.
        group = heads.queries // heads.keys
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    queries, keys = query.size(2), key.size(2)
    is_plain_causal = heads.is_causal and mask is None and heads.window is None and queries == keys
    bias = None if mask is None else additive(mask, query.dtype)
    if (
        not is_plain_causal
        and (unseen := masked_positions(heads, queries, keys, query.device)) is not None
    ):
        bias = torch.where(unseen, -torch.inf, query.new_zeros(()) if bias is None else bias)
    return functional.scaled_dot_product_attention(
        query, key, value, bias, is_causal=is_plain_causal, scale=heads.scale
    )


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, heads: AttentionConfig, mask: Tensor | None
) -> Tensor:
    """Takes the heads first, as `_scaled_dot_product` does, but returns the tokens first."""
    return _flash.attention(
        *(each.transpose(1, 2) for each in (query, key, value)),
        scale=heads.scale,
        window=(heads.window and heads.window - 1, 0 if heads.is_causal else None),
        mask=None if mask is None else additive(_flash.unexpanded(mask), query.dtype),
        deterministic=True,
    )[0]


def _op_by_op(
    packed: Tensor,
    heads: AttentionConfig,
    mask: Tensor | None,
    rotation: RopeTables | None,
    cache: KVCache | None,
) -> Tensor:
    sequences, _, tokens, head_size = heads.cache_shape(packed)
    length = tokens if cache is None else cache.keys.size(2)
    mask = checked_mask(mask, (sequences, heads.queries, tokens, length))
    parts = packed.unflatten(2, (-1, head_size))
    query, key, value = parts.split([heads.queries, heads.keys, heads.keys], 2)
    if rotation is not None:
        _rope.check(rotation, sequences, tokens, head_size)
        query, key = _rope.apply_rope(query, rotation), _rope.apply_rope(key, rotation)
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    if cache is not None:
        cache.keys[:, :, length - tokens :] = key
        cache.values[:, :, length - tokens :] = value
        key, value = cache
    has_kernel = query.dtype.itemsize == 2 and head_size <= _flash.MAX_HEAD_SIZE
    if has_kernel and custom_op.is_on_gpu(packed):
        return _flash_attention(query, key, value, heads, mask).flatten(2)
    return _scaled_dot_product(query, key, value, heads, mask).transpose(1, 2).flatten(2)


def _rows_op_by_op(*arguments: Any) -> Tensor:
    return _op_by_op(*arguments).flatten(0, 1).contiguous()


def plan_attention(
    plan: Plan,
    packed: TensorSpec,
    heads: AttentionConfig,
    attention_mask: TensorSpec | None,
    rotation: RopeTables | None,
    cache: KVCache | None,
    output: TensorSpec | None = None,
) -> TensorSpec:
    """Plans `attend`, with a result of [sequences * tokens, heads * head_size]."""
    sequences, key_heads, tokens, head_size = heads.cache_shape(packed)
    is_step = cache is not None and tokens == 1 and sequences != 0
    kernel = kernels.kernel_for(plan, packed.dtype, head_size) if is_step else None
    shape = sequences * tokens, heads.queries * head_size
    if kernel is None or cache is None:
        given = packed, heads, attention_mask, rotation, cache
        rows = plan.computed(shape, packed.dtype, _rows_op_by_op, *given)
        return rows if output is None else plan.copy(output.view(*shape), rows)

    length, mask = cache.keys.size(2), attention_mask
    for each in cache:
        checks.check("The KV cache", each, (packed.dtype,))
        checks.check_shape("The KV cache", each, (sequences, key_heads, length, head_size), "here")
    if mask is not None:
        mask = _broadcasting(mask, (sequences, heads.queries, 1, length))
    if rotation is not None:
        _rope.check(rotation, sequences, 1, head_size)
    rows = plan.new(shape, packed.dtype) if output is None else output.view(*shape)
    seeing = heads.queries, heads.scale, heads.window
    kernels.attend(plan, kernel, packed, rows, *seeing, mask, rotation, cache)
    return rows


_attend_once = planned(plan_attention)


@planned
def attend_into(
    plan: Plan,
    output: TensorSpec,
    packed: TensorSpec,
    heads: AttentionConfig,
    attention_mask: TensorSpec | None,
    rotation: RopeTables | None,
    cache: KVCache | None,
) -> None:
    """Writes what `attend` would return to a contiguous tensor, without gradients."""
    checks.check("output", output, (packed.dtype,))
    plan_attention(plan, packed, heads, attention_mask, rotation, cache, output)


def attend(
    packed: Tensor,
    heads: AttentionConfig,
    mask: Tensor | None = None,
    rotation: RopeTables | None = None,
    cache: KVCache | None = None,
) -> Tensor:
    """Returns [sequences, tokens, heads * head_size]. With no cache or rotation, it has gradients.

    Args:
        packed: For each token, all its query heads, then the keys, then the values.
        heads: How to split `packed`, and what each token sees.
        mask: An attention mask, in any form that `checked_mask` takes.
        rotation: The RoPE tables to apply to the queries and keys.
        cache: A KV cache from `extend_cache`, whose last positions receive these tokens.
    """
    if cache is None or packed.shape[1:-1] != (1,):
        return _op_by_op(packed, heads, mask, rotation, cache)
    rows: Tensor = _attend_once(packed, heads, mask, rotation, cache)
    return rows.unsqueeze(1)
