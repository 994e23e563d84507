"""Attention from its formula, in the dtype of its inputs, and the standard that ours is held to."""

import torch

from tests.support.tensors import assert_accurate


def plain(query, key, value, *biases, allowed=None, scale=None):
    """The tensors are [..., heads, length, head_size]. A row with nothing to see gives zeros."""
    scores = query @ key.transpose(-1, -2) * (scale or query.shape[-1] ** -0.5)
    for bias in biases:
        scores = scores + bias
    if allowed is not None:
        scores = scores.masked_fill(~allowed.to(scores.device), -torch.inf)
    is_blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0) @ value


def plain_evoformer(query, key, value, *biases):
    return plain(*(each.transpose(-2, -3) for each in (query, key, value)), *biases).transpose(
        -2, -3
    )


def spread(layout, block_size, queries, keys):
    whole = layout.bool().repeat_interleave(block_size, -2).repeat_interleave(block_size, -1)
    return whole[..., :queries, :keys]


def with_gradients(function, inputs, grad):
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = function(*leaves)
    return [output, *torch.autograd.grad(output, leaves, grad.to(output))]


def check(put, ours, reference, inputs, output_shape=None):
    """Compares the output and every gradient with float64's."""
    grad = torch.randn(output_shape or inputs[0].shape).to(inputs[0].dtype)
    actual = with_gradients(ours, [*map(put, inputs)], put(grad))
    exact = with_gradients(reference, [each.double() for each in inputs], grad)
    for results in zip(actual, exact, with_gradients(reference, inputs, grad), strict=True):
        assert_accurate(*results)
    return actual
