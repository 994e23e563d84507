"""Evoformer attention and block-sparse attention: the public functions and their checks."""

import operator

import torch
from torch import Tensor
from torch.nn import functional

from opkiln._core import checks, custom_op, scalars
from opkiln._core.planning import checked_once
from opkiln._core.tensor_spec import AnyTensor, TensorSpec
from opkiln.ops._attention.args import MAX_HEAD_SIZE, MAX_LENGTH, blocks_of, fits, is_block_size
from opkiln.ops._attention.shortcut import attend


def _check_heads(query: AnyTensor, key: AnyTensor, value: AnyTensor, dims: list[str]) -> None:
    """`dims` names the tensors' axes, the length third. Autocast may yet match their dtypes."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.check(name, tensor)
        if tensor.dim() != len(dims):
            raise ValueError(f"{name} must be [{', '.join(dims)}], not {tuple(tensor.shape)}.")
        if tensor.shape[2] > MAX_LENGTH:
            raise ValueError(f"{name} may have a length of 2^22, not {tensor.shape[2]}.")
    shape = *query.shape[:2], key.shape[2], *query.shape[3:]
    for name, tensor in (("key", key), ("value", value)):
        checks.check_shape(name, tensor, shape, "like query but for the keys' length")
    if not 1 <= query.shape[-1] <= MAX_HEAD_SIZE:
        raise ValueError(f"The head size must be from 1 to 128, not {query.shape[-1]}.")


def _check_bias(name: str, bias: AnyTensor | None, shape: tuple[int, ...]) -> None:
    if bias is None:
        return
    if isinstance(bias, (Tensor, TensorSpec)) and not bias.is_floating_point():
        raise TypeError(
            f"{name} must be float32, float16 or bfloat16, not {bias.dtype}. It is added to the "
            "scores, so casting a mask would hide nothing. For one that is true or 1 where a key "
            "is seen, pass torch.where(mask.bool(), 0.0, -torch.inf)."
        )
    checks.check(name, bias)
    if not fits((1,) * (len(shape) - bias.dim()) + tuple(bias.shape), shape):
        raise ValueError(f"{name} must broadcast to {shape}, and {tuple(bias.shape)} does not.")


def _size_and_scale(query: AnyTensor, scale: float | None) -> tuple[int, float]:
    """Returns the head size, and `scale` as a float."""
    # A graph is for one head size. torch 2.4 can neither pad nor scale by a symbolic one.
    size = operator.index(query.shape[-1])
    if isinstance(scale, Tensor):
        raise ValueError("scale must be a finite number, not a tensor; it would get no gradient.")
    scale = size**-0.5 if scale is None else scalars.real("scale", scale)
    if not abs(scale) < 1e38:
        raise ValueError(f"scale must be a finite number, not {scale}.")
    return size, scale


def _attend(size: int, query: Tensor, key: Tensor, value: Tensor, *others: object) -> Tensor:
    """Applies autocast, and pads the head size to a multiple of 8 if need be."""
    if custom_op.autocast_dtype(query):
        query, key, value = map(custom_op.narrowed_by_autocast, (query, key, value))
    if not query.dtype == key.dtype == value.dtype:
        checks.check("key", key, [query.dtype])
        checks.check("value", value, [query.dtype])
    if padding := -size % checks.ALIGNMENT:
        query, key, value = (functional.pad(each, (0, padding)) for each in (query, key, value))
    output = attend(query, key, value, *others)
    # The copy keeps the order that the axes have in memory.
    return output[..., :size].clone() if padding else output


@checked_once
def _check_evoformer(
    query: AnyTensor,
    key: AnyTensor,
    value: AnyTensor,
    mask_bias: AnyTensor | None,
    pair_bias: AnyTensor | None,
    scale: float | None,
) -> tuple[int, float]:
    _check_heads(query, key, value, ["batch", "sequences", "length", "heads", "head_size"])
    (batch, sequences, queries, heads, _), keys = query.shape, key.shape[2]
    _check_bias("mask_bias", mask_bias, (batch, sequences, 1, 1, keys))
    _check_bias("pair_bias", pair_bias, (batch, sequences, heads, queries, keys))
    return _size_and_scale(query, scale)


def evoformer_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask_bias: Tensor | None = None,
    pair_bias: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Computes attention with two additive biases, as AlphaFold's Evoformer does.

    For each batch, sequence and head:

        output = softmax(query @ key^T * scale + mask_bias + pair_bias) @ value

    On a GPU the algorithm is FlashAttention-2, which never stores the scores. On the CPU, torch
    stores them all in float32. A query whose scores are all -inf gets zeros. Gradients flow to all
    five tensors.

    Args:
        query: `[batch, sequences, queries, heads, head_size]` in float16 or bfloat16, and on the
            CPU also in float32. Autocast converts `query`, `key` and `value` to its dtype.
            `head_size` is from 1 to 128, and `queries` and `keys` are at most 2^22.
        key: `[batch, sequences, keys, heads, head_size]` in the dtype of `query`.
        value: A tensor with the shape and dtype of `key`.
        mask_bias: A float tensor that broadcasts to `[batch, sequences, 1, 1, keys]`, or None. An
            element of -inf hides its key.
        pair_bias: A float tensor that broadcasts to `[batch, sequences, heads, queries, keys]`, or
            None. It is rounded to `query`'s dtype, with finite values kept finite.
        scale: A number that multiplies the dot products. None stands for `1 / sqrt(head_size)`.

    Returns:
        A tensor with the shape of `query`, in its dtype or in autocast's.

    Raises:
        TypeError: A tensor argument is not a tensor of the dtypes described, such as a float32
            `query` on a GPU, or `key` or `value` has another dtype than `query`.
        ValueError: A shape is not as described, the head size or a length is out of range, the
            tensors are on different devices, or `scale` is a tensor or is not finite.
    """
    size, scale = _check_evoformer(query, key, value, mask_bias, pair_bias, scale)
    return _attend(size, query, key, value, mask_bias, pair_bias, None, 0, scale)


def _check_layout(layout: AnyTensor, block_size: int, heads: int, queries: int, keys: int) -> None:
    checks.check("layout", layout, [torch.bool, torch.uint8, torch.int32, torch.int64])
    if not is_block_size(block_size):
        raise ValueError(f"block_size must be a multiple of 16 up to 128, not {block_size!r}.")
    blocks = blocks_of(queries, block_size), blocks_of(keys, block_size)
    # torch.compile takes `in` to be false for sizes that are symbolic, so this uses `==`.
    if layout.shape[-2:] != blocks or not (layout.dim() == 2 or fits(layout.shape[:-2], (heads,))):
        raise ValueError(
            f"With blocks of {block_size}, layout must have the shape {blocks} or "
            f"{(heads, *blocks)}, not {tuple(layout.shape)}."
        )


@checked_once
def _check_block_sparse(
    query: AnyTensor,
    key: AnyTensor,
    value: AnyTensor,
    layout: AnyTensor,
    block_size: int,
    mask_bias: AnyTensor | None,
    pair_bias: AnyTensor | None,
    scale: float | None,
) -> tuple[int, int, float]:
    _check_heads(query, key, value, ["batch", "heads", "length", "head_size"])
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    block_size = scalars.count("block_size", block_size)
    _check_layout(layout, block_size, heads, queries, keys)
    _check_bias("mask_bias", mask_bias, (batch, 1, 1, keys))
    _check_bias("pair_bias", pair_bias, (batch, heads, queries, keys))
    return block_size, *_size_and_scale(query, scale)


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Tensor,
    block_size: int,
    *,
    mask_bias: Tensor | None = None,
    pair_bias: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Computes attention in which each block of queries sees only some blocks of keys.

    For each batch and head:

        scores = query @ key^T * scale + mask_bias + pair_bias
        scores[i, j] = -inf    unless layout[head, i // block_size, j // block_size]
        output = softmax(scores) @ value

    On a GPU the algorithm is FlashAttention-2, which never stores the scores, and hidden blocks are
    skipped in steps of up to 64 keys. On the CPU, torch stores all the scores in float32. A query
    that sees no key gets zeros. Gradients flow to `query`, `key`, `value` and both biases.

    Args:
        query: `[batch, heads, queries, head_size]` in float16 or bfloat16, and on the CPU also in
            float32. Autocast converts `query`, `key` and `value` to its dtype. `head_size` is from
            1 to 128, and `queries` and `keys` are at most 2^22.
        key: `[batch, heads, keys, head_size]` in the dtype of `query`.
        value: A tensor with the shape and dtype of `key`.
        layout: `[heads, ceil(queries / block_size), ceil(keys / block_size)]` in bool, uint8, int32
            or int64, nonzero where a block of queries sees a block of keys. For one layout that all
            heads share, leave the first dimension out or make it 1.
        block_size: The queries or keys in a block: a multiple of 16, up to 128. The last block of
            each side may be short.
        mask_bias: A float tensor that broadcasts to `[batch, 1, 1, keys]`, or None. An element of
            -inf hides its key.
        pair_bias: A float tensor that broadcasts to `[batch, heads, queries, keys]`, or None. It is
            rounded to `query`'s dtype, with finite values kept finite.
        scale: A number that multiplies the dot products. None stands for `1 / sqrt(head_size)`.

    Returns:
        A tensor with the shape of `query`, in its dtype or in autocast's. Its memory is ordered as
        `[batch, queries, heads, head_size]`, so `transpose(1, 2)` of it is contiguous.

    Raises:
        TypeError: A tensor argument is not a tensor of the dtypes described, such as a float32
            `query` on a GPU, or `key` or `value` has another dtype than `query`.
        ValueError: A shape is not as described, `block_size`, the head size or a length is out of
            range, the tensors are on different devices, or `scale` is a tensor or is not finite.
    """
    block_size, size, scale = _check_block_sparse(
        query, key, value, layout, block_size, mask_bias, pair_bias, scale
    )
    # A layout of integers is copied, so its owner may change it before the backward pass.
    return _attend(size, query, key, value, mask_bias, pair_bias, layout.bool(), block_size, scale)
