"""flash-attn's definitions in plain torch, one sequence at a time, in the dtype of the inputs."""

import itertools
import math

import torch

from tests.support.tensors import assert_accurate


def scores(q, k, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, slopes=None):
    """Takes `[length, heads, size]`, and returns `[heads, queries, keys]`, with -inf if hidden."""
    k = k.repeat_interleave(q.size(1) // k.size(1), 1)
    logits = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or 1 / math.sqrt(q.size(2)))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    position, key = torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    if slopes is not None:
        logits = logits - (slopes[:, None, None] * (position - key).abs()).to(q.dtype)
    left, right = (math.inf if side < 0 else side for side in window_size)
    is_seen = (key >= position - left) & (key <= position + (0 if causal else right))
    return logits.masked_fill(~is_seen, -math.inf)


def attend(q, k, v, s_aux=None, factors=1, **options):
    """Returns a sequence's output and log-sum-exp. `factors` is dropout's, on the weights."""
    logits = scores(q, k, **options)
    sinks = logits.new_full((q.size(1),), -math.inf) if s_aux is None else s_aux
    logits = torch.cat([logits, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    is_blind = (logits == -math.inf).all(2, keepdim=True)
    logits = logits.masked_fill(is_blind, 0)
    weights = (logits.softmax(2).masked_fill(is_blind, 0)[..., :-1] * factors).to(q.dtype)
    output = torch.einsum("hij,jhd->ihd", weights, v.repeat_interleave(q.size(1) // v.size(1), 1))
    return output, logits.detach().logsumexp(2).masked_fill(is_blind[..., 0], math.inf)


def each_sequence(qs, ks, vs, alibi_slopes=None, factors=None, **options):
    """Returns the outputs and the log-sum-exps of sequences."""
    results = []
    for at, (q, k, v) in enumerate(zip(qs, ks, vs, strict=True)):
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(qs), -1)[at]
        own = 1 if factors is None else factors[at, :, : len(q), : len(k)]
        results.append(attend(q, k, v, slopes=slopes, factors=own, **options))
    return zip(*results, strict=True)


def batched(q, k, v, **options):
    outputs, lses = each_sequence(q, k, v, **options)
    return torch.stack(outputs), torch.stack(lses)


def packed(q, k, v, query_counts, key_counts, **options):
    parts = q.split(query_counts), k.split(key_counts), v.split(key_counts)
    outputs, lses = each_sequence(*parts, **options)
    return torch.cat(outputs), torch.cat(lses, 1)


def offsets(counts):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


def tables(positions, pairs, dtype=torch.float32):
    angles = 7 * torch.rand(positions, pairs)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotated(x, cos, sin, positions, interleaved):
    """Multiplies pairs of columns as complex numbers. `positions` has one for each token."""
    pairs = torch.arange(cos.size(1))
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turns = torch.complex(cos.double(), sin.double())[positions].unsqueeze(-2)
    product = torch.complex(x[..., real].double(), x[..., imaginary].double()) * turns
    result = x.clone()
    result[..., real], result[..., imaginary] = product.real.to(x.dtype), product.imag.to(x.dtype)
    return result


def placed(put, options):
    return {name: put(each) if torch.is_tensor(each) else each for name, each in options.items()}


def assert_lse(actual, exact):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=1e-4, atol=1e-4)


def check(put, ours, reference, inputs):
    """Compares the outputs, log-sum-exps and gradients. Ours runs first, and may draw a mask."""
    leaves = [put(each).requires_grad_() for each in inputs]
    output, lse, *_ = ours(*leaves)
    upstream = torch.randn(output.shape).to(output.dtype)
    columns = [[output, *torch.autograd.grad(output, leaves, put(upstream))]]
    for dtype in (torch.float64, output.dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        expected, expected_lse = reference(*leaves)
        columns.append([expected, *torch.autograd.grad(expected, leaves, upstream.to(dtype))])
        if dtype == torch.float64:
            assert_lse(lse, expected_lse)
    for actual, exact, torchs in zip(*columns, strict=True):
        assert_accurate(actual, exact.detach(), torchs)
