"""What the checks of the ops over rows share: their inputs, widths and tolerances."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln.selftest._check import Check, Checks

ROWS = 9
HALVES = [torch.float16, torch.bfloat16]
# The widths give several row groups in a warp, several warps in a row group, and unaligned rows.
_WIDTHS = [40, 2560, 301]
_CASES = list(itertools.product([torch.float32, *HALVES], _WIDTHS, [ROWS]))
# With this few rows, one launch also sums the gradients of weights and biases.
_CASES += [(torch.float32, 301, 3), (torch.bfloat16, 40, 3)]


def random_inputs(
    dtype: torch.dtype, width: int, matrices: int, vectors: int, rows: int = ROWS
) -> list[Tensor]:
    """Returns multiples of 1/16, so that the sum of two is exact in every dtype."""
    shapes = [(rows, width)] * matrices + [(width,)] * vectors
    return [(torch.randint(-48, 49, shape) / 16).to(dtype) for shape in shapes]


def check_rounded(name: str, actual: Tensor, expected: Tensor, roundings: int = 0) -> Check:
    """`roundings` counts the values in the dtype that the result is worked out from."""
    limits = torch.finfo(actual.dtype)
    slack = (2e-6 + roundings * limits.eps) * expected.abs().max().item() + limits.tiny * limits.eps
    label = f"{name} {str(actual.dtype).removeprefix('torch.')}"
    return Check(label, actual.detach(), expected.detach(), slack)


def forward_and_backward(
    name: str,
    device: torch.device,
    ours: Callable[..., Tensor],
    formula: Callable[..., Tensor],
    counts: tuple[int, int],
    roundings: int = 0,
) -> Checks:
    """Checks `ours` and all its gradients against `formula`, in every dtype and at every width.

    `counts` is how many matrices, and then how many vectors, both functions take.
    """
    for dtype, width, rows in _CASES:
        grad, *inputs = random_inputs(dtype, width, counts[0] + 1, counts[1], rows)
        exact = [each.double().requires_grad_() for each in inputs]
        leaves = [each.to(device, copy=True).requires_grad_() for each in inputs]
        output, expected = ours(*leaves), formula(*exact)
        yield check_rounded(f"{name} of {width}", output, expected)
        pairs = zip(
            torch.autograd.grad(output, leaves, grad.to(device, copy=True)),
            torch.autograd.grad(expected, exact, grad.double()),
            strict=True,
        )
        for index, pair in enumerate(pairs):
            yield check_rounded(f"{name} of {width}, gradient {index}", *pair, roundings)


def on_device_and_exact(
    device: torch.device, tensors: Sequence[Tensor]
) -> tuple[list[Any], list[Tensor]]:
    """Returns copies of the tensors on the device, and copies in float64 on the host."""
    return [each.to(device, copy=True) for each in tensors], [each.double() for each in tensors]
