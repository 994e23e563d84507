"""Finds what keeps a call of torch's `scaled_dot_product_attention` from opkiln's kernels.

The compiler can trace all of this, so each reason is a fixed sentence, with no size in it.
"""

from typing import Any, NamedTuple

import torch

from opkiln._core import checks, custom_op
from opkiln._core.dtypes import DTYPES, HALVES
from opkiln._core.planning import checked_once
from opkiln._core.routing import PLAIN_TYPES
from opkiln._core.tensor_spec import AnyTensor, Shape
from opkiln.ops._flash import operands
from opkiln.ops._flash.operands import MASK_DTYPES, MAX_HEAD_SIZE, MAX_LENGTH

# torch's own tracers make these, which stand for plain tensors.
_STAND_INS = ("FakeTensor", "FunctionalTensor")


class Operands(NamedTuple):
    query: Any
    key: Any
    value: Any
    attn_mask: Any


def size_at(tensor: AnyTensor, at: int) -> int:
    """Returns the size at a negative index, which is 1 before the first dimension."""
    return tensor.shape[at] if -at <= tensor.dim() else 1


def leading_shape(query: AnyTensor, key: AnyTensor, value: AnyTensor, enable_gqa: bool) -> Shape:
    """Returns the output's sizes before its queries, if the three tensors do broadcast."""
    sizes = []
    for at in range(-max(query.dim(), key.dim(), value.dim()), -2):
        size = size_at(query, at)
        if not (enable_gqa and at == -3):
            size = size_at(key, at) if size == 1 else size
            size = size_at(value, at) if size == 1 else size
        sizes.append(size)
    return tuple(sizes)


def _why_not_shapes(given: Operands, enable_gqa: bool) -> str | None:
    query, key, value, mask = given
    if min(query.dim(), key.dim(), value.dim()) < (3 if enable_gqa else 2):
        return "query, key and value need a length and a head size, and with enable_gqa heads"
    if key.shape[-1] != query.shape[-1]:
        return "key must have the head size of query"
    if value.shape[-2] != key.shape[-2]:
        return "value must have the length of key"
    if not (1 <= query.shape[-1] <= MAX_HEAD_SIZE and 1 <= value.shape[-1] <= MAX_HEAD_SIZE):
        return "the head sizes of query and value must be from 1 to 256"
    if query.shape[-2] > MAX_LENGTH or key.shape[-2] > MAX_LENGTH:
        return "the lengths of query and key must be at most 2^28"
    leading = leading_shape(query, key, value, enable_gqa)
    for each in (key, value):
        if not checks.broadcasts(each.shape[:-3], leading[:-1]):
            return "the batch dimensions of query, key and value must broadcast"
        heads, own = leading[-1] if leading else 1, size_at(each, -3)
        if own != heads and own != 1 and not (enable_gqa and own != 0 and heads % own == 0):
            return "the heads of key and value must match query's, or with enable_gqa divide them"
    scores = (*leading, query.shape[-2], key.shape[-2])
    if mask is not None and not checks.broadcasts(mask.shape, scores):
        return "attn_mask must broadcast to [..., heads, queries, keys]"
    return None


@checked_once
def check(
    query: AnyTensor,
    key: AnyTensor,
    value: AnyTensor,
    attn_mask: AnyTensor | None,
    dropout_p: float,
    enable_gqa: bool,
) -> tuple[float, bool]:
    """Returns the dropout, and whether the op takes these shapes as they are.

    Autocast may yet make the dtypes agree, so that is left to the op.
    """
    given = Operands(query, key, value, attn_mask)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.check(name, tensor)
    if attn_mask is not None:
        checks.check("attn_mask", attn_mask, MASK_DTYPES)
    if (reason := _why_not_shapes(given, enable_gqa)) is not None:
        named = zip(given._fields, given, strict=True)
        shapes = ", ".join(
            f"{name} {tuple(each.shape)}" for name, each in named if each is not None
        )
        raise ValueError(f"Attention cannot take {shapes}: {reason}.")
    if not 0 <= (dropout := operands.number("dropout_p", dropout_p)) <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, not {dropout}.")
    if not query.dim() == key.dim() == value.dim() == 4:
        return dropout, False
    has_one_batch = query.shape[0] == key.shape[0] and key.shape[:2] == value.shape[:2]
    # The compiler of torch 2.4 can branch on a symbolic size, but cannot make a bool of one.
    if has_one_batch and key.shape[1] <= query.shape[1]:
        return dropout, True
    return dropout, False


def is_plain(tensor: Any) -> bool:
    """Whether it is a dense tensor of no subclass. Anything that is no tensor is not."""
    is_plain_type = type(tensor) in PLAIN_TYPES or type(tensor).__name__ in _STAND_INS
    return is_plain_type and tensor.layout is torch.strided and not tensor.is_nested


def _why_not_dtypes(given: Operands) -> str | None:
    query, key, value, mask = given
    if query.dtype not in DTYPES or key.dtype not in DTYPES or value.dtype not in DTYPES:
        return "query, key and value must be float16 or bfloat16"
    autocast_dtype = custom_op.autocast_dtype(query)
    if autocast_dtype is None and not query.dtype == key.dtype == value.dtype:
        return "query, key and value must have one dtype"
    if (query.dtype if autocast_dtype is None else autocast_dtype) not in HALVES:
        return "query, key and value must be float16 or bfloat16"
    if mask is not None and mask.dtype not in MASK_DTYPES:
        return "attn_mask must be bool, float32, float16 or bfloat16"
    return None


def why_not_sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,
) -> str | None:
    """Returns a clause that says why the kernels cannot take this call, or None if they can.

    It does not ask whether the tensors' one device is a GPU that the wheel has code for.
    """
    given = Operands(query, key, value, attn_mask)
    for each in (query, key, value) if attn_mask is None else (query, key, value, attn_mask):
        if not is_plain(each):
            return "the tensors must be plain ones, and not nested, sparse or of a subclass"
        if each.device != query.device:
            return "the tensors must be on one device"
    numbers = (int, float, torch.SymInt, torch.SymFloat)
    if not (isinstance(dropout_p, numbers) and 0 <= dropout_p <= 1):
        return "dropout_p must be a number from 0 to 1"
    if scale is not None and not (isinstance(scale, numbers) and -1e38 < scale < 1e38):
        return "scale must be a finite number"
    if not (isinstance(is_causal, (bool, torch.SymBool)) and isinstance(enable_gqa, bool)):
        return "is_causal and enable_gqa must be True or False"
    return _why_not_dtypes(given) or _why_not_shapes(given, enable_gqa)
