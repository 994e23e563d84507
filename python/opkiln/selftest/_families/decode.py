"""Attention for one new token, and DeepSpeed's inference op, against the formulas in float64."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from opkiln._core.dtypes import DTYPES
from opkiln.deepspeed._ops.transformer_inference import linear
from opkiln.ops import _decode, _rope
from opkiln.ops._decode import KVCache
from opkiln.selftest._check import Check, Checks

_PAST, _WIDTH = 300, 24


def _turned(head: Tensor) -> Tensor:
    """With a base of one, every pair at position 1 turns by one radian."""
    pairs = torch.complex(*head.chunk(2, -1)) * torch.tensor(1j, dtype=torch.complex128).exp()
    return torch.cat([pairs.real, pairs.imag], -1)


def decode(device: torch.device) -> Checks:
    for (dtype, name), size in itertools.product(DTYPES.items(), (10, 128)):
        token, past = (
            torch.randn(2, 1, 4 * size).to(dtype),
            torch.randn(2, 2, 1, _PAST, size).to(dtype),
        )
        mask = torch.rand(2, 1, 1, _PAST + 1) < 0.8
        placed, heads = token.to(device, copy=True), _decode.AttentionConfig(2, 1, size**-0.5)
        cache = _decode.extend_cache(
            KVCache(*past.to(device, copy=True)), placed, heads.cache_shape(placed), _PAST + 1
        )
        rotation = _rope.tables_at(placed.new_ones(1, 1), size, 1.0, False)
        actual = _decode.attend(placed, heads, mask.to(device, copy=True), rotation, cache)

        query, key, value = token.double().view(2, 4, 1, size).split([2, 1, 1], 1)
        keys = torch.cat([past[0], _turned(key).to(dtype)], 2).double()
        scores = (_turned(query) @ keys.mT * heads.scale).masked_fill(~mask, -torch.inf)
        expected = scores.softmax(-1) @ torch.cat([past[1], value], 2)
        slack = torch.finfo(dtype).eps / 2 + 1e-5
        yield Check(f"decode of {size} {name}", actual, expected.view(2, 1, -1), slack)
        yield Check(f"decode of {size} {name}, keys", cache.keys, keys, 8 * slack)


def transformer_inference(device: torch.device) -> Checks:
    shapes = (2, 3, _WIDTH), (_WIDTH, 8), (8,), (_WIDTH,), (_WIDTH,)
    inputs = [torch.randn(shape) for shape in shapes]
    x, weight, bias, gamma, beta = (each.to(device, copy=True) for each in inputs)
    actual, _ = linear.qkv_gemm(x, weight, x, bias, gamma, beta, 1e-5, True, False, False)
    x, weight, bias, gamma, beta = (each.double() for each in inputs)
    expected = functional.layer_norm(x, [_WIDTH], gamma, beta) @ weight + bias
    yield Check("transformer_inference", actual, expected, 1e-4)
