"""Attention over sequences of different lengths, packed end to end."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from opkiln._core import checks
from opkiln.flash_attn import _conventions, _probabilities
from opkiln.flash_attn._conventions import BATCHED, PACKED, Result, WindowSize
from opkiln.ops import _flash


class _WithoutGradient(torch.autograd.Function):
    """Makes a backward pass raise, where a detached output would lose its gradients in silence."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(
            "Attention with a block_table has no backward pass; pass k and v without pages."
        )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
) -> Result:
    """Computes `flash_attn_func` within each of several sequences that are packed end to end.

    Args:
        q: The queries, `[tokens, heads, size]`.
        k: The keys, `[key tokens, key heads, size]`. With `block_table`,
            `[pages, page size, key heads, size]`.
        v: The values, laid out as the keys are.
        cu_seqlens_q: int32, `[sequences + 1]`: where each sequence's queries start, and where the
            last one's end. Queries outside every sequence give zeros.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: The most queries in a sequence. Only `S_dmask` needs it, so a tensor here does
            not otherwise make the host wait for the GPU.
        max_seqlen_k: The same for the keys.
        dropout_p: As in `flash_attn_func`.
        softmax_scale: As in `flash_attn_func`.
        causal: As in `flash_attn_func`.
        window_size: As in `flash_attn_func`.
        softcap: As in `flash_attn_func`.
        alibi_slopes: As in `flash_attn_func`, `[heads]` or `[sequences, heads]`.
        deterministic: As in `flash_attn_func`.
        return_attn_probs: As in `flash_attn_func`.
        block_table: int32, `[sequences, pages of a sequence]`: the pages that hold each sequence's
            keys and values. There is then no dropout and no backward pass.
        s_aux: As in `flash_attn_func`.

    Returns:
        The output, `[tokens, heads, value size]`. With `return_attn_probs`, a tuple of the output,
        the float32 log-sum-exp `[heads, tokens]`, and `S_dmask`.

    Raises:
        TypeError: A tensor has the wrong dtype.
        ValueError: The shapes or devices disagree, a number is out of range, or `block_table` comes
            with dropout.
    """
    _conventions.check_dims(PACKED, q=q)
    _conventions.check_dims(PACKED if block_table is None else BATCHED, k=k, v=v)
    checks.check("cu_seqlens_q", cu_seqlens_q, (torch.int32,))  # None would mean one sequence.
    if block_table is not None and dropout_p:
        raise ValueError(f"With a block_table, dropout_p must be 0, not {dropout_p}.")
    window = _conventions.window(causal, window_size)
    seed = _probabilities.new_seed(dropout_p, q) if return_attn_probs else None
    options: dict[str, Any] = {
        "query_offsets": cu_seqlens_q,
        "key_offsets": cu_seqlens_k,
        "scale": softmax_scale,
        "window": window,
        "slopes": alibi_slopes,
        "sinks": s_aux,
        "softcap": softcap,
    }
    if block_table is None:
        output, lse = _conventions.call(
            _flash.attention,
            q[None],
            k[None],
            v[None],
            dropout=dropout_p,
            seed=seed,
            deterministic=deterministic,
            **options,
        )
    else:
        output, lse = _conventions.call(
            _flash.attend_to_cache, q[None], k, v, block_table=block_table, **options
        )
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            output = _WithoutGradient.apply(output, q, k, v)  # type: ignore[no-untyped-call]
    output = output.squeeze(0)  # The gradient of `output[0]` would be a copy.
    if not return_attn_probs:
        return output
    scoring = _probabilities.Scoring(softmax_scale, window, alibi_slopes, softcap, dropout_p, seed)
    offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    weights = _probabilities.of_packed(q, k, offsets, longest, scoring)
    return output, _conventions.lse(lse[0]), weights


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Computes `flash_attn_varlen_func` on keys and values that are stacked in one tensor.

    Args:
        q: The queries, `[tokens, heads, size]`.
        kv: The keys and values, `[key tokens, 2, key heads, size]`.
        cu_seqlens_q: As in `flash_attn_varlen_func`.
        cu_seqlens_k: As in `flash_attn_varlen_func`.
        max_seqlen_q: As in `flash_attn_varlen_func`.
        max_seqlen_k: As in `flash_attn_varlen_func`.
        dropout_p: As in `flash_attn_varlen_func`.
        softmax_scale: As in `flash_attn_varlen_func`.
        causal: As in `flash_attn_varlen_func`.
        window_size: As in `flash_attn_varlen_func`.
        softcap: As in `flash_attn_varlen_func`.
        alibi_slopes: As in `flash_attn_varlen_func`.
        deterministic: As in `flash_attn_varlen_func`.
        return_attn_probs: As in `flash_attn_varlen_func`.

    Returns:
        What `flash_attn_varlen_func` returns.

    Raises:
        TypeError: As in `flash_attn_varlen_func`.
        ValueError: As in `flash_attn_varlen_func`, or the stacked dimension has another size.
    """
    k, v = _conventions.unstacked("kv", kv, PACKED)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Computes `flash_attn_varlen_func` on queries, keys and values stacked in one tensor.

    Args:
        qkv: The queries, keys and values, `[tokens, 3, heads, size]`.
        cu_seqlens: Both `cu_seqlens_q` and `cu_seqlens_k`.
        max_seqlen: Both `max_seqlen_q` and `max_seqlen_k`.
        dropout_p: As in `flash_attn_varlen_func`.
        softmax_scale: As in `flash_attn_varlen_func`.
        causal: As in `flash_attn_varlen_func`.
        window_size: As in `flash_attn_varlen_func`.
        softcap: As in `flash_attn_varlen_func`.
        alibi_slopes: As in `flash_attn_varlen_func`.
        deterministic: As in `flash_attn_varlen_func`.
        return_attn_probs: As in `flash_attn_varlen_func`.

    Returns:
        What `flash_attn_varlen_func` returns.

    Raises:
        TypeError: As in `flash_attn_varlen_func`.
        ValueError: As in `flash_attn_varlen_func`, or the stacked dimension has another size.
    """
    q, k, v = _conventions.unstacked("qkv", qkv, PACKED)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
