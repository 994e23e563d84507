"""Rotates pairs of a head's columns by the angles of the token's position."""

import torch
from torch import Tensor

from opkiln._core import checks
from opkiln.flash_attn import _conventions
from opkiln.flash_attn._conventions import BATCHED, PACKED


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | Tensor | None = None,
) -> Tensor:
    """Rotates the first columns of each head, and leaves the rest.

        (a, b) -> (a * cos - b * sin, a * sin + b * cos)

    Args:
        x: `[batch, length, heads, size]`, or `[tokens, heads, size]` with `cu_seqlens`.
        cos: `[positions, rotated columns / 2]`.
        sin: The sines that go with `cos`.
        interleaved: Whether a pair is two neighbouring columns, as in GPT-J, and not one from each
            half of the rotated columns, as in Llama.
        inplace: Whether to write the result to `x`.
        seqlen_offsets: The position of each sequence's first token: an integer, or a tensor
            `[batch]`. Where a tensor takes a token beyond the tables, that token is not rotated.
        cu_seqlens: `[sequences + 1]`: where each packed sequence starts, and where the last ends.
        max_seqlen: The longest packed sequence. An integer is checked against the tables.

    Returns:
        The rotated tensor.

    Raises:
        TypeError: A tensor has the wrong dtype.
        ValueError: The shapes disagree, or the tables are too short.
    """
    _conventions.check_dims(BATCHED if cu_seqlens is None else PACKED, x=x)
    rotated = _rotated(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens, max_seqlen)
    return _stored(x, rotated) if inplace else rotated


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates, in place, the queries and keys of a tensor that also holds the values.

    Args:
        qkv: `[batch, length, 3, heads, size]`, or `[batch, length, heads + 2 * key heads, size]`.
        cos: As in `apply_rotary_emb`.
        sin: As in `apply_rotary_emb`.
        cos_k: The keys' own cosines, if they differ.
        sin_k: The keys' own sines, if they differ.
        interleaved: As in `apply_rotary_emb`.
        seqlen_offsets: As in `apply_rotary_emb`.
        num_heads_q: The number of query heads, which the second layout needs.

    Returns:
        The whole tensor, rotated.

    Raises:
        TypeError: As in `apply_rotary_emb`.
        ValueError: As in `apply_rotary_emb`, or `num_heads_q` does not fit `qkv`.
    """
    checks.check("qkv", qkv)
    if qkv.dim() != len(BATCHED):
        q, k, v = _conventions.unstacked("qkv", qkv, BATCHED)
    elif (
        num_heads_q is None or not 0 < num_heads_q < qkv.size(2) or (qkv.size(2) - num_heads_q) % 2
    ):
        raise ValueError(
            f"num_heads_q must leave as many of qkv's {qkv.size(2)} heads for the keys as for the "
            f"values, and is {num_heads_q}."
        )
    else:
        key_heads = (qkv.size(2) - num_heads_q) // 2
        q, k, v = qkv.split([num_heads_q, key_heads, key_heads], 2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = _rotated(q, cos, sin, interleaved, seqlen_offsets)
    k = _rotated(k, cos_k, sin_k, interleaved, seqlen_offsets)
    return _stored(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates, in place, the keys of a tensor that also holds the values.

    Args:
        kv: `[batch, length, 2, heads, size]`.
        cos: As in `apply_rotary_emb`.
        sin: As in `apply_rotary_emb`.
        interleaved: As in `apply_rotary_emb`.
        seqlen_offsets: As in `apply_rotary_emb`.

    Returns:
        The whole tensor, rotated.

    Raises:
        TypeError: As in `apply_rotary_emb`.
        ValueError: As in `apply_rotary_emb`.
    """
    k, v = _conventions.unstacked("kv", kv, BATCHED)
    return _stored(kv, torch.stack([_rotated(k, cos, sin, interleaved, seqlen_offsets), v], 2))


def _stored(destination: Tensor, result: Tensor) -> Tensor:
    """Autograd does not see the write, as in flash-attn, where models rely on that.

    It would refuse to write to a leaf, or to use `k` from `qkv.unbind()` once `q` has been written.
    """
    is_hidden = result.requires_grad and not torch.compiler.is_compiling()
    with torch.no_grad():
        (destination.data if is_hidden else destination).copy_(result)
    return result if result.requires_grad else destination


def _check_tables(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    checks.check("x", x)
    _conventions.check_dims(("positions", "rotated columns / 2"), cos=cos)
    checks.check_shape("sin", sin, cos.shape, "like cos")
    if 2 * cos.size(1) > x.size(-1):
        raise ValueError(
            f"cos must have at most {x.size(-1) // 2} columns, one for each pair in a head, not "
            f"{cos.size(1)}."
        )


def _check_offsets(offsets: int | Tensor, sequences: int, longest: int, positions: int) -> None:
    if isinstance(offsets, Tensor):
        checks.check("seqlen_offsets", offsets, (torch.int32, torch.int64))
        if offsets.shape != (sequences,):
            raise ValueError(
                f"seqlen_offsets must have the shape ({sequences},), with a position for each "
                f"sequence, not {tuple(offsets.shape)}."
            )
        offsets = 0
    if offsets < 0:
        raise ValueError(f"seqlen_offsets must be 0 or more, not {offsets}.")
    if offsets + longest > positions:
        raise ValueError(
            f"cos and sin must have {offsets + longest} rows or more, one for each position, not "
            f"{positions}."
        )


def _packed_positions(tokens: int, cu_seqlens: Tensor, offsets: int | Tensor) -> Tensor:
    """A token outside every sequence gets the position -1."""
    token = torch.arange(tokens, device=cu_seqlens.device)
    sequence = torch.bucketize(token, cu_seqlens[1:-1].long(), right=True)
    positions = token + (offsets - cu_seqlens[:-1])[sequence]
    return positions.masked_fill((token < cu_seqlens[0]) | (token >= cu_seqlens[-1]), -1)


def _rows(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """A position outside the tables gets the angle 0."""
    rows = positions.clamp(0, cos.size(0) - 1)
    is_outside = (rows != positions)[..., None]
    return cos[rows].masked_fill(is_outside, 1), sin[rows].masked_fill(is_outside, 0)


def _rotated(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | Tensor | None = None,
) -> Tensor:
    _check_tables(x, cos, sin)
    if cu_seqlens is not None:
        longest = 0 if max_seqlen is None or isinstance(max_seqlen, Tensor) else max_seqlen
        _check_offsets(offsets, cu_seqlens.size(0) - 1, longest, cos.size(0))
        cos, sin = _rows(cos, sin, _packed_positions(x.size(0), cu_seqlens, offsets))
    else:
        length = x.size(1)
        _check_offsets(offsets, x.size(0), length, cos.size(0))
        if isinstance(offsets, Tensor):
            cos, sin = _rows(cos, sin, offsets[:, None] + torch.arange(length, device=x.device))
        else:
            cos, sin = cos[offsets : offsets + length], sin[offsets : offsets + length]

    pairs, pair_dim = cos.size(-1), -1 if interleaved else -2
    cos, sin = cos.detach().float().unsqueeze(-2), sin.detach().float().unsqueeze(-2)
    head, rest = x.split([2 * pairs, x.size(-1) - 2 * pairs], -1)
    a, b = head.float().unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(pair_dim)
    halves = torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin)
    head = torch.stack([half.to(x.dtype) for half in halves], pair_dim).flatten(-2)
    return torch.cat([head, rest], -1) if rest.size(-1) else head
