"""Attention over a batch of sequences of one length."""

from torch import Tensor

from opkiln.flash_attn import _conventions, _probabilities
from opkiln.flash_attn._conventions import BATCHED, Result, WindowSize
from opkiln.ops import _flash


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Result:
    """Computes attention, in memory that is linear in the length.

        softmax(q @ k.T * softmax_scale) @ v

    Args:
        q: The queries, `[batch, queries, heads, size]`.
        k: The keys, `[batch, keys, key heads, size]`.
        v: The values, `[batch, keys, key heads, value size]`.
        dropout_p: The share of the weights to drop. Pass 0 when evaluating.
        softmax_scale: The factor of the scores. By default, `size ** -0.5`.
        causal: Whether a query sees no key after its own position.
        window_size: How many keys a query sees before and after the one at its own position. A
            negative number sets no limit.
        softcap: If not 0, a scaled score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: float32, `[heads]` or `[batch, heads]`. A score loses the slope times the
            distance between its query and key.
        deterministic: Whether the gradients must have the same bits in every run, which is slower.
            The output always has.
        return_attn_probs: Whether to return the log-sum-exp and the dropout pattern too.
        s_aux: Attention sinks, `[heads]`: one more logit in each softmax, which has no value.
            flash-attn lacks this argument.

    Returns:
        The output, `[batch, queries, heads, value size]`. With `return_attn_probs`, a tuple of the
        output, the float32 log-sum-exp `[batch, heads, queries]`, and `S_dmask`, which is empty
        without dropout. docs/flash-attn.md describes it.

    Raises:
        TypeError: A tensor has the wrong dtype.
        ValueError: The shapes or devices disagree, or a number is out of range.
    """
    window = _conventions.window(causal, window_size)
    seed = _probabilities.new_seed(dropout_p, q) if return_attn_probs else None
    output, lse = _conventions.call(
        _flash.attention,
        q,
        k,
        v,
        scale=softmax_scale,
        window=window,
        slopes=alibi_slopes,
        sinks=s_aux,
        softcap=softcap,
        dropout=dropout_p,
        seed=seed,
        deterministic=deterministic,
    )
    if not return_attn_probs:
        return output
    scoring = _probabilities.Scoring(softmax_scale, window, alibi_slopes, softcap, dropout_p, seed)
    return output, _conventions.lse(lse), _probabilities.of_batch(q, k, scoring)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Computes `flash_attn_func` on keys and values that are stacked in one tensor.

    Args:
        q: The queries, `[batch, queries, heads, size]`.
        kv: The keys and values, `[batch, keys, 2, key heads, size]`.
        dropout_p: As in `flash_attn_func`.
        softmax_scale: As in `flash_attn_func`.
        causal: As in `flash_attn_func`.
        window_size: As in `flash_attn_func`.
        softcap: As in `flash_attn_func`.
        alibi_slopes: As in `flash_attn_func`.
        deterministic: As in `flash_attn_func`.
        return_attn_probs: As in `flash_attn_func`.

    Returns:
        What `flash_attn_func` returns.

    Raises:
        TypeError: As in `flash_attn_func`.
        ValueError: As in `flash_attn_func`, or the stacked dimension has another size.
    """
    k, v = _conventions.unstacked("kv", kv, BATCHED)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Computes `flash_attn_func` on queries, keys and values that are stacked in one tensor.

    Args:
        qkv: The queries, keys and values, `[batch, length, 3, heads, size]`.
        dropout_p: As in `flash_attn_func`.
        softmax_scale: As in `flash_attn_func`.
        causal: As in `flash_attn_func`.
        window_size: As in `flash_attn_func`.
        softcap: As in `flash_attn_func`.
        alibi_slopes: As in `flash_attn_func`.
        deterministic: As in `flash_attn_func`.
        return_attn_probs: As in `flash_attn_func`.

    Returns:
        What `flash_attn_func` returns.

    Raises:
        TypeError: As in `flash_attn_func`.
        ValueError: As in `flash_attn_func`, or the stacked dimension has another size.
    """
    q, k, v = _conventions.unstacked("qkv", qkv, BATCHED)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
