"""The forward and backward passes apart, without autograd, as flash-attn has had them since 2.7.

DeepSpeed's FPDT attends to one chunk of keys at a time and merges the results. It then gives each
chunk's backward pass the merged output and log-sum-exp.
"""

import torch
from torch import Tensor

from opkiln._core import checks
from opkiln.flash_attn import _conventions, _probabilities
from opkiln.flash_attn._conventions import BATCHED
from opkiln.ops import _flash


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, the log-sum-exp, `S_dmask` and the backward pass's `rng_state`."""
    window = _conventions.window(causal, (window_size_left, window_size_right))
    seed = _probabilities.new_seed(dropout_p, q)
    scoring = _probabilities.Scoring(softmax_scale, window, alibi_slopes, softcap, dropout_p, seed)
    with torch.no_grad():
        output, lse = _conventions.call(
            _flash.attention,
            q,
            k,
            v,
            scale=softmax_scale,
            window=window,
            slopes=alibi_slopes,
            softcap=softcap,
            dropout=dropout_p,
            seed=seed,
        )
    weights = _probabilities.of_batch(q, k, scoring) if return_softmax else q.new_empty(0)
    rng_state = q.new_zeros(2, dtype=torch.int64) if seed is None else seed.repeat(2)
    return output, _conventions.lse(lse), weights, rng_state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes `dq`, `dk` and `dv`, and returns the sums of `dout * out`, [batch, heads, queries]."""
    _conventions.check_dims(BATCHED, q=q, k=k, v=v)
    for name, destination, input in (("q", dq, q), ("k", dk, k), ("v", dv, v)):
        checks.check_shape(f"d{name}", destination, input.shape, f"like {name}")
    if dropout_p and rng_state is None:
        raise ValueError(
            "With dropout, rng_state must be the one that _flash_attn_forward returned, or the "
            "gradients would be those of another mask. DeepSpeed's FPDT does not keep it, so set "
            "its attention dropout to 0."
        )
    window = _conventions.window(causal, (window_size_left, window_size_right))
    seed = rng_state[:1] if dropout_p and rng_state is not None else None
    with torch.no_grad():
        grads = _conventions.call(
            _flash.attention_backward,
            dout,
            q,
            k,
            v,
            out,
            softmax_lse,
            scale=softmax_scale,
            window=window,
            slopes=alibi_slopes,
            softcap=softcap,
            dropout=dropout_p,
            seed=seed,
            deterministic=deterministic,
        )
        for destination, grad in zip((dq, dk, dv), grads, strict=True):
            if destination is not None:
                destination.copy_(grad)
        return (dout.float() * out).sum(-1).transpose(1, 2).contiguous()
