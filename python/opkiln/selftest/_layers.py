"""Every kernel of the norms, softmax and activations, against torch's formulas in float64."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opkiln import ops
from opkiln.deepspeed._ops.inference_core_ops import gated_activation, rms_pre_norm
from opkiln.deepspeed._ops.spatial_inference import nhwc_bias_add_bias_add
from opkiln.selftest._check import Check

Checks = Iterator[Check]

_ROWS, _EPS = 9, 1e-3
_HALVES = [torch.float16, torch.bfloat16]
# Several row groups in a warp, several warps in a row group, and rows that are not aligned.
_WIDTHS = [40, 2560, 301]
_CASES = list(itertools.product([torch.float32, *_HALVES], _WIDTHS))


def _random(dtype: torch.dtype, width: int, matrices: int, vectors: int) -> list[Tensor]:
    """They are multiples of 1/16, so that the sum of two is exact in every dtype."""
    shapes = [(_ROWS, width)] * matrices + [(width,)] * vectors
    return [(torch.randint(-48, 49, shape) / 16).to(dtype) for shape in shapes]


def _check(name: str, actual: Tensor, expected: Tensor, roundings: int = 0) -> Check:
    """`roundings` counts the values in the dtype that the result is worked out from."""
    limits = torch.finfo(actual.dtype)
    slack = (2e-6 + roundings * limits.eps) * expected.abs().max().item() + limits.tiny * limits.eps
    label = f"{name} {str(actual.dtype).removeprefix('torch.')}"
    return Check(label, actual.detach(), expected.detach(), slack)


def _both_ways(
    name: str,
    device: torch.device,
    ours: Callable[..., Tensor],
    formula: Callable[..., Tensor],
    counts: tuple[int, int],
    roundings: int = 0,
) -> Checks:
    for dtype, width in _CASES:
        grad, *inputs = _random(dtype, width, counts[0] + 1, counts[1])
        exact = [each.double().requires_grad_() for each in inputs]
        leaves = [each.to(device, copy=True).requires_grad_() for each in inputs]
        output, expected = ours(*leaves), formula(*exact)
        yield _check(f"{name} of {width}", output, expected)
        pairs = zip(
            torch.autograd.grad(output, leaves, grad.to(device, copy=True)),
            torch.autograd.grad(expected, exact, grad.double()),
            strict=True,
        )
        for index, pair in enumerate(pairs):
            yield _check(f"{name} of {width}, gradient {index}", *pair, roundings)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + _EPS).sqrt() * weight


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _rms_norm(x - x.mean(-1, keepdim=True), weight) + bias


def norm(device: torch.device) -> Checks:
    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return ops.rms_norm(x, weight.shape, weight, _EPS)

    def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.add_layer_norm(x, residual, weight.shape, weight, bias, _EPS)[0]

    yield from _both_ways("rms_norm", device, rms_norm, _rms_norm, (1, 1))
    yield from _both_ways(
        "add_layer_norm", device, add_layer_norm, lambda x, r, *w: _layer_norm(x + r, *w), (2, 2)
    )
    yield from _both_ways(
        "softmax", device, lambda x: ops.softmax(x, -1), lambda x: x.softmax(-1), (1, 0), 2
    )


def activation(device: torch.device) -> Checks:
    yield from _both_ways(
        "bias and gelu",
        device,
        lambda x, bias: ops.bias_activation(x, bias, "gelu"),
        lambda x, bias: functional.gelu(x + bias),
        (1, 1),
        2,
    )
    yield from _both_ways("swiglu", device, ops.swiglu, lambda g, u: functional.silu(g) * u, (2, 0))


def _to(device: torch.device, tensors: Sequence[Tensor]) -> tuple[list[Any], list[Tensor]]:
    """Returns them on the device, and in float64."""
    return [each.to(device, copy=True) for each in tensors], [each.double() for each in tensors]


def inference_core_ops(device: torch.device) -> Checks:
    for dtype in (torch.float32, *_HALVES):
        (x, residual, weight), exact = _to(device, _random(dtype, 48, 2, 1))
        gated = x.new_empty(_ROWS, 24)
        gated_activation(gated, x, weight, 3)
        gate, up = (exact[0] + exact[2]).view(_ROWS, 24, 2).unbind(-1)
        expected = functional.gelu(gate, approximate="tanh") * up
        yield _check("inference_core_ops gated_activation", gated, expected)

        rms_pre_norm(x, residual, x, residual, weight, _EPS)
        total = exact[0] + exact[1]
        yield _check("inference_core_ops rms_pre_norm", x, _rms_norm(total, exact[2]))
        yield _check("inference_core_ops rms_pre_norm, sum", residual, total)


def spatial_inference(device: torch.device) -> Checks:
    for dtype in (torch.float32, *_HALVES):
        (x, other, bias, other_bias), exact = _to(device, _random(dtype, 48, 2, 2))
        actual = nhwc_bias_add_bias_add(x, bias, other, other_bias)
        yield _check("spatial_inference", actual, exact[0] + exact[1] + exact[2] + exact[3])
