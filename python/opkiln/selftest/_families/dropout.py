"""Dropout, by itself and in attention, against a mask that torch's integers work out."""

import torch
from torch import Tensor

from opkiln import _placement
from opkiln.ops import _dropout, _self_attention
from opkiln.selftest._check import Check, Checks
from opkiln.selftest._families._row_ops import forward_and_backward

_KEY, _RATIO, _WORD = 0x1234_5678_9ABC_DEF0, 0.25, 2**32
_GOLDEN = 0x9E3779B9


def _mix(x: Tensor, key: Tensor | int) -> Tensor:
    x = x % _WORD
    x = (x ^ x >> 16) * (0x85EBCA6B - _WORD) % _WORD  # A negative factor keeps this within int64.
    x = (x ^ x >> 13 ^ key) * (0xC2B2AE35 - _WORD) % _WORD
    return x ^ x >> 16


def _factors(indices: Tensor, positions: Tensor) -> Tensor:
    """Returns the masks with these indices, scaled."""
    high, low = divmod(_KEY, _WORD)
    inner_keys = _mix(indices + low, high)
    hashes = _mix(positions + _mix(inner_keys + high, low), inner_keys)
    return (hashes >= _RATIO * _WORD).double() / (1 - _RATIO)


def _formula(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    rows, width = x.shape
    return (x + bias) * _factors(torch.arange(rows).unsqueeze(1), torch.arange(width)) + residual


def _in_attention(device: torch.device, key: Tensor) -> Checks:
    tokens, size = 20, 64
    packed, grad = torch.randn(1, tokens, 3 * size).half(), torch.randn(1, tokens, size).half()
    ours, exact = packed.to(device, copy=True).requires_grad_(), packed.double().requires_grad_()
    queries, keys, values = exact.chunk(3, -1)
    positions = torch.arange(tokens).unsqueeze(1) * _GOLDEN + torch.arange(tokens)
    weights = (queries @ keys.mT * size**-0.5).softmax(-1) * _factors(torch.tensor(0), positions)
    outputs = _self_attention.FORWARD(ours, None, key, 1, _RATIO)[0], weights @ values
    grads = [
        torch.autograd.grad(output, leaf, grad.to(output))[0]
        for output, leaf in zip(outputs, (ours, exact), strict=True)
    ]
    for name, (actual, expected) in ("output", outputs), ("gradient", grads):
        # The weights and their gradients are rounded before each matmul.
        slack = 2 * torch.finfo(actual.dtype).eps * expected.abs().max().item()
        yield Check(f"dropout in attention, {name}", actual.detach(), expected.detach(), slack)


def dropout(device: torch.device) -> Checks:
    key = torch.tensor(_KEY).to(device, copy=True)

    def ours(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
        return _dropout.dropout(x, bias, residual, key, _RATIO)

    yield from forward_and_backward("dropout", device, ours, _formula, (2, 1), 2)
    if _placement.placement(key) is not None:
        yield from _in_attention(device, key)
