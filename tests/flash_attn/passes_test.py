"""The two private functions, with the arguments that DeepSpeed's FPDT gives them."""

import torch

from opkiln.flash_attn import flash_attn_func
from opkiln.flash_attn.flash_attn_interface import _flash_attn_backward, _flash_attn_forward
from tests.flash_attn import reference
from tests.support.tensors import assert_accurate

SCALE = 0.25


def forward(q, k, v, causal, dropout=0.0):
    sides = {"window_size_left": -1, "window_size_right": -1}
    return _flash_attn_forward(
        q,
        k,
        v,
        dropout,
        SCALE,
        causal=causal,
        **sides,
        softcap=0.0,
        alibi_slopes=None,
        return_softmax=False,
    )


def backward(dout, q, k, v, out, lse, causal, dropout=0.0, rng_state=None):
    grads = [torch.full_like(each, torch.nan) for each in (q, k, v)]
    options = dropout, SCALE, causal, -1, -1, 0.0, None, True
    sums = _flash_attn_backward(dout, q, k, v, out, lse, *grads, *options, rng_state=rng_state)
    torch.testing.assert_close(sums, torch.einsum("bihd,bihd->bhi", dout.float(), out.float()))
    return grads


def test_chunks_of_keys_merge_into_the_whole(put):
    """The last chunk of queries sees an earlier chunk of keys in full, and its own causally."""
    q, dout = torch.randn(2, 2, 12, 4, 16).bfloat16()
    k, v = torch.randn(2, 2, 24, 2, 16).bfloat16()
    chunks = [(put(q), put(k[:, at : at + 12]), put(v[:, at : at + 12])) for at in (0, 12)]
    parts = [forward(*chunk, causal=at == 1)[:2] for at, chunk in enumerate(chunks)]
    lse = torch.logaddexp(parts[0][1], parts[1][1])
    out = sum(part * (own - lse).exp().mT[..., None] for part, own in parts).bfloat16()
    grads = [backward(put(dout), *chunk, out, lse, at == 1) for at, chunk in enumerate(chunks)]
    dqs, dks, dvs = zip(*grads, strict=True)

    columns = [[out, sum(dqs), torch.cat(dks, 1), torch.cat(dvs, 1)]]
    for dtype in (torch.float64, torch.bfloat16):
        leaves = [each.detach().to(dtype).requires_grad_() for each in (q, k, v)]
        whole, _ = reference.batched(*leaves, softmax_scale=SCALE, causal=True)
        columns.append([whole.detach(), *torch.autograd.grad(whole, leaves, dout.to(dtype))])
    for triple in zip(*columns, strict=True):
        assert_accurate(*triple)


def test_the_rng_state_replays_the_dropout(put):
    *inputs, dout = torch.randn(4, 2, 9, 2, 16).half()
    tensors = [*map(put, inputs)]
    torch.manual_seed(1)
    out, lse, _, rng_state = forward(*tensors, causal=False, dropout=0.5)
    ours = [out, *backward(put(dout), *tensors, out, lse, False, 0.5, rng_state)]

    torch.manual_seed(1)
    *_, pattern = flash_attn_func(*tensors, 0.5, SCALE, return_attn_probs=True)
    columns = [ours]
    for dtype in (torch.float64, torch.float16):
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        whole, _ = reference.batched(*leaves, softmax_scale=SCALE, factors=2 * (pattern.cpu() > 0))
        columns.append([whole.detach(), *torch.autograd.grad(whole, leaves, dout.to(dtype))])
    for triple in zip(*columns, strict=True):
        assert_accurate(*triple)


def test_a_query_that_sees_no_key_has_a_gradient_of_zero(put):
    q, dout = (put(torch.randn(1, 5, 1, 16).half()) for _ in range(2))
    k, v = (put(torch.randn(1, 3, 1, 16).half()) for _ in range(2))
    out, lse, _, _ = forward(q, k, v, causal=True)
    assert lse[0, 0, :2].tolist() == [torch.inf] * 2
    dq, dk, dv = backward(dout, q, k, v, out, lse, causal=True)
    assert not dq[:, :2].any()
    assert all(each.isfinite().all() and each.any() for each in (dq, dk, dv))
