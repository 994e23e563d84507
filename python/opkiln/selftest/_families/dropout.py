"""Dropout with its bias and residual, against a mask that torch's integers work out."""

import torch
from torch import Tensor

from opkiln.ops import _dropout
from opkiln.selftest._check import Checks
from opkiln.selftest._families._row_ops import forward_and_backward

_KEY, _RATIO, _WORD = 0x1234_5678_9ABC_DEF0, 0.25, 2**32


def _mix(x: Tensor, key: Tensor | int) -> Tensor:
    x = x % _WORD
    x = (x ^ x >> 16) * (0x85EBCA6B - _WORD) % _WORD  # A negative factor keeps this within int64.
    x = (x ^ x >> 13 ^ key) * (0xC2B2AE35 - _WORD) % _WORD
    return x ^ x >> 16


def _formula(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    (rows, width), (high, low) = x.shape, divmod(_KEY, _WORD)
    inner_keys = _mix(torch.arange(rows).unsqueeze(1) + low, high)
    hashes = _mix(torch.arange(width) + _mix(inner_keys + high, low), inner_keys)
    return (x + bias) * (hashes >= _RATIO * _WORD) / (1 - _RATIO) + residual


def dropout(device: torch.device) -> Checks:
    key = torch.tensor(_KEY).to(device, copy=True)

    def ours(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
        return _dropout.dropout(x, bias, residual, key, _RATIO)

    yield from forward_and_backward("dropout", device, ours, _formula, (2, 1), 2)
