"""The grouped GEMM, with groups of each height that has a kernel of its own."""

import itertools

import torch
from torch.nn import functional

from opkiln.deepspeed._ops.cutlass_ops import moe_gemm
from opkiln.selftest._check import Check, Checks

_DEPTH, _COLUMNS = 264, 136
_SILU = 2  # In DeepSpeed's ActivationType.


def _check(name: str, device: torch.device, dtype: torch.dtype, sizes: list[int]) -> Check:
    groups = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    shapes = (len(groups), _DEPTH), (len(sizes), _DEPTH, _COLUMNS), (len(sizes), _COLUMNS)
    input, weights, bias = (torch.randn(shape).div(4).to(dtype) for shape in shapes)
    output = torch.empty(len(groups), _COLUMNS, dtype=dtype).to(device)
    operands = input, weights, bias, torch.tensor(sizes).cumsum(0)
    moe_gemm(output, *(each.to(device) for each in operands), _SILU)
    by_every_group = input.double() @ weights.double() + bias[:, None]
    expected = functional.silu(by_every_group[groups, torch.arange(len(groups))])
    return Check(name, output, expected, 2e-5)


def grouped_gemm(device: torch.device) -> Checks:
    for dtype, sizes in itertools.product(
        [torch.float16, torch.bfloat16], [[18, 0, 1], [3, 0, 70], [129, 140]]
    ):
        yield _check(f"groups of {sizes} rows in {dtype}", device, dtype, sizes)


def cutlass_ops(device: torch.device) -> Checks:
    yield _check("cutlass_ops", device, torch.float16, [0, 5, 2])
