"""Evoformer attention and block-sparse attention."""

import torch
from torch import Tensor
from torch.nn import functional

from opkiln.ops import _attention_op, _library, _operands, _tiles
from opkiln.ops._attention_kernels import HEAD_SIZES
from opkiln.ops._attention_op import BLOCK_SIZES, MAX_LENGTH, blocks_of


def _checked(query: Tensor, key: Tensor, value: Tensor, dims: list[str]) -> list[Tensor]:
    """`dims` names the dimensions, of which the third is the length."""
    tensors = []
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _operands.check(name, tensor)
        if tensor.dim() != len(dims):
            raise ValueError(f"{name} must be [{', '.join(dims)}], not {tuple(tensor.shape)}.")
        if tensor.shape[2] > MAX_LENGTH:
            raise ValueError(f"{name} may have a length of 2^22, not {tensor.shape[2]}.")
        tensors.append(_library.narrowed_by_autocast(tensor))
    shape = *query.shape[:2], key.shape[2], *query.shape[3:]
    for name, tensor in (("key", tensors[1]), ("value", tensors[2])):
        _operands.check(name, tensor, [tensors[0].dtype])
        _operands.check_shape(name, tensor, shape, "like query but for the keys' length")
    if not 1 <= query.shape[-1] <= HEAD_SIZES[-1]:
        raise ValueError(f"The head size must be from 1 to 128, not {query.shape[-1]}.")
    return tensors


def _bias(name: str, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """Returns it with as many dimensions as `shape`."""
    if bias is None:
        return None
    _operands.check(name, bias)
    whole = bias[(None,) * (len(shape) - bias.dim())] if bias.dim() < len(shape) else bias
    if not _attention_op.fits(whole.shape, shape):
        raise ValueError(f"{name} must broadcast to {shape}, and {tuple(bias.shape)} does not.")
    return whole


def _attend(heads: list[Tensor], *others: object, scale: float | None) -> Tensor:
    size = heads[0].shape[-1]
    if scale is None:
        scale = size**-0.5
    elif isinstance(scale, Tensor) or not abs(scale) < 1e38:
        raise ValueError(f"scale must be a finite number, not {scale}.")
    padding = -size % _tiles.ALIGNMENT
    if padding:
        heads = [functional.pad(each, (0, padding)) for each in heads]
    output: Tensor = _attention_op.FORWARD(*heads, *others, scale)[0]
    return output[..., :size].contiguous() if padding else output


def evoformer_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask_bias: Tensor | None = None,
    pair_bias: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Returns `softmax(query . key * scale + mask_bias + pair_bias) . value`, shaped like `query`.

    A query whose scores are all -inf gets zeros.

    Args:
        query: `[batch, sequences, queries, heads, head_size]`.
        key: `[batch, sequences, keys, heads, head_size]`.
        value: Like `key`.
        mask_bias: It broadcasts to `[batch, sequences, 1, 1, keys]`.
        pair_bias: It broadcasts to `[batch, 1, heads, queries, keys]`.
        scale: By default, `1 / sqrt(head_size)`.
    """
    tensors = _checked(query, key, value, ["batch", "sequences", "length", "heads", "head_size"])
    (batch, sequences, queries, heads, _), keys = query.shape, key.shape[2]
    mask_bias = _bias("mask_bias", mask_bias, (batch, sequences, 1, 1, keys))
    pair_bias = _bias("pair_bias", pair_bias, (batch, 1, heads, queries, keys))
    return _attend(tensors, mask_bias, pair_bias, None, 0, scale=scale)


def _layout(layout: Tensor, block_size: int, heads: int, queries: int, keys: int) -> Tensor:
    _operands.check("layout", layout, [torch.bool, torch.uint8, torch.int32, torch.int64])
    if not isinstance(block_size, int) or block_size % 16 or not 0 < block_size <= BLOCK_SIZES[-1]:
        raise ValueError(f"block_size must be a multiple of 16 up to 128, not {block_size!r}.")
    blocks = blocks_of(queries, block_size), blocks_of(keys, block_size)
    if layout.shape not in (blocks, (1, *blocks), (heads, *blocks)):
        raise ValueError(
            f"With blocks of {block_size}, layout must have the shape {blocks} or "
            f"{(heads, *blocks)}, not {tuple(layout.shape)}."
        )
    return (layout[None] if layout.dim() == 2 else layout).bool()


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
    """Like `evoformer_attention`, but each block of queries sees only some blocks of keys.

    Args:
        query: `[batch, heads, queries, head_size]`, as for `scaled_dot_product_attention`.
        key: `[batch, heads, keys, head_size]`.
        value: Like `key`.
        layout: `[heads, blocks of queries, blocks of keys]`, true or nonzero where they attend.
            All heads may share one. The last block of each side may be short.
        block_size: A multiple of 16, up to 128.
        mask_bias: It broadcasts to `[batch, 1, 1, keys]`.
        pair_bias: It broadcasts to `[batch, heads, queries, keys]`.
        scale: By default, `1 / sqrt(head_size)`.
    """
    tensors = _checked(query, key, value, ["batch", "heads", "length", "head_size"])
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    layout = _layout(layout, block_size, heads, queries, keys)
    mask_bias = _bias("mask_bias", mask_bias, (batch, 1, 1, keys))
    pair_bias = _bias("pair_bias", pair_bias, (batch, heads, queries, keys))

    # The kernels' sequences share a pair bias, and their batches each have one.
    unused = 0 if pair_bias is None or pair_bias.shape[0] == 1 else 1
    output = _attend(
        [each.transpose(1, 2).unsqueeze(unused) for each in tensors],
        None if mask_bias is None else mask_bias.unsqueeze(unused),
        None if pair_bias is None else pair_bias.unsqueeze(1),
        layout,
        block_size,
        scale=scale,
    )
    return output.squeeze(unused).transpose(1, 2)
