"""Attention for one new token, and the two transformer ops, against their formulas in float64."""

import itertools
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from opkiln._core.dtypes import DTYPES
from opkiln.deepspeed._ops import stochastic_transformer as stochastic_transformer_op
from opkiln.deepspeed._ops import transformer as transformer_op
from opkiln.deepspeed._ops.transformer_inference import linear
from opkiln.ops import _decode, _rope
from opkiln.ops._decode import KVCache
from opkiln.selftest._check import Check

Checks = Iterator[Check]

_PAST, _WIDTH, _HEADS = 300, 24, 3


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
        rotation = _rope.at(placed.new_ones(1, 1), size, 1.0, False)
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


def _layer(name: str, op: ModuleType, device: torch.device) -> Checks:
    plain = torch.nn.TransformerEncoderLayer(
        _WIDTH, _HEADS, 40, 0.0, torch.nn.GELU("tanh"), batch_first=True
    )
    x, grad = torch.randn(2, 2, 5, _WIDTH)
    parts = plain.self_attn, plain.norm1, plain.linear1, plain.linear2, plain.norm2
    tensors = x, torch.zeros(2, 1, 1, 5), *(p for part in parts for p in part.parameters())
    op.create_transformer_layer_fp32(0, 2, _WIDTH, _HEADS, 40, 0.0, 0.0, 1e-5, 0, *[False] * 6)
    results = op.forward_fp32(0, *(each.detach().to(device, copy=True) for each in tensors), True)
    input_grad, *_ = op.backward_fp32(0, grad.to(device, copy=True), *results)

    exact = x.double().requires_grad_()
    expected = plain.double()(exact)
    yield Check(name, results[0], expected.detach(), 1e-4)
    (exact_grad,) = torch.autograd.grad(expected, exact, grad)
    yield Check(f"{name}, gradient", input_grad, exact_grad, 1e-4)


def transformer(device: torch.device) -> Checks:
    return _layer("transformer", transformer_op, device)


def stochastic_transformer(device: torch.device) -> Checks:
    return _layer("stochastic_transformer", stochastic_transformer_op, device)
