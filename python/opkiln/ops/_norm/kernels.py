"""Launches RMSNorm and LayerNorm over checked rows, or computes them with torch on the CPU."""

from typing import Any

import torch
from torch import Tensor

from opkiln import _placement
from opkiln._core.checks import as_rows, common_place, new_like
from opkiln._core.launch_cache import cached_launch
from opkiln._core.row_launch import RowKernels, operand
from opkiln._placement import Placement

_NORM = RowKernels("norm", "norm", "Norm", threads=1024, vectors_per_thread=4)
_NORM_OF_SUM = RowKernels("norm", "norm_of_sum", "Norm", threads=512, vectors_per_thread=4)
_RMS_BACKWARD, _LAYER_BACKWARD = (
    RowKernels(
        "norm", name, "NormBackward", threads=512, vectors_per_thread=4, takes_many_rows=True
    )
    for name in ("rms_norm_backward", "layer_norm_backward")
)


def normalize(
    place: Placement | None,
    width: int,
    eps: float,
    is_centered: bool,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    output: Tensor,
    sum: Tensor | None = None,
    statistics: Tensor | None = None,
) -> None:
    """Writes LayerNorm if `is_centered`, or else RMSNorm, of each row of `input + residual`.

    `output`, `sum` and `statistics` are contiguous, and are written. `statistics` is float32 [rows,
    2]: each row's mean and reciprocal standard deviation.
    """
    size = input.numel()
    if not size:
        return
    if place is not None:
        (_NORM if residual is None else _NORM_OF_SUM).launch(
            place,
            size // width,
            width,
            (as_rows(input, width), as_rows(residual, width), output, sum),
            (as_rows(weight, width), as_rows(bias, width)),
            0 if statistics is None else statistics.data_ptr(),
            eps,
            1 / width,
            is_centered,
        )
        return

    total = input if residual is None else (input + residual).to(input.dtype)
    x = total.reshape(-1, width).float()
    mean = x.new_zeros(len(x), 1)
    for _ in range(2 if is_centered else 0):  # The second round takes out the first one's rounding.
        mean += (x - mean).mean(1, keepdim=True)
    x = x - mean
    scale = (x.square().mean(1, keepdim=True) + eps).rsqrt()
    x *= scale
    if weight is not None:
        x *= weight.reshape(width)
    if bias is not None:
        x += bias.reshape(width)
    if sum is not None:
        sum.copy_(total)
    if statistics is not None:
        torch.cat([mean, scale], 1, out=statistics)
    output.view(-1, width).copy_(x)


@cached_launch
def _backward_on_gpu(
    input: Tensor,
    output_grad: Tensor,
    sum_grad: Tensor | None,
    weight: Tensor | None,
    statistics: Tensor,
    is_centered: bool,
    *are_wanted: bool,
) -> list[Tensor | None]:
    place = common_place(input=input, output_grad=output_grad, sum_grad=sum_grad, weight=weight)
    rows = len(statistics)
    width, input_grad = input.numel() // rows, new_like(input)
    matrices = [as_rows(each, width) for each in (input, output_grad, sum_grad, input_grad)]
    vectors, statistics = [as_rows(weight, width)], statistics.contiguous()
    kernels = _LAYER_BACKWARD if is_centered else _RMS_BACKWARD
    plan, fields = kernels.bind(place, rows, width, matrices, vectors)

    shape = min(plan.grid.groups, rows), width
    totals = [statistics.new_empty(shape) if is_wanted else None for is_wanted in are_wanted]
    fields += *operand(totals[0]), *operand(totals[1])
    plan.launch(place, *fields, statistics.data_ptr(), 1 / width)
    return [input_grad, *totals]


def _backward_with_torch(
    input: Tensor,
    output_grad: Tensor,
    sum_grad: Tensor | None,
    weight: Tensor | None,
    statistics: Tensor,
    is_centered: bool,
    *are_wanted: bool,
) -> list[Tensor | None]:
    rows = len(statistics)
    mean, scale = statistics.split(1, dim=1)
    normalized = (input.reshape(rows, -1) - mean) * scale
    grad = output_grad.reshape(rows, -1).float()
    weighted = grad if weight is None else grad * weight.flatten()
    dx = weighted - normalized * (weighted * normalized).mean(1, keepdim=True)
    if is_centered:
        dx -= weighted.mean(1, keepdim=True)
    dx *= scale
    if sum_grad is not None:
        dx += sum_grad.reshape(rows, -1)
    input_grad = new_like(input).copy_(dx.reshape(input.shape))
    return [
        input_grad,
        grad * normalized if are_wanted[0] else None,
        grad if are_wanted[1] else None,
    ]


def backward(input: Tensor, *arguments: Any) -> list[Any]:
    """Returns the input's gradient, and matrices whose columns add up to those of weight and bias.

    `input` is what was normalized, and is not empty. The last two arguments say which of the
    matrices are wanted.
    """
    is_on_gpu = _placement.placement(input) is not None
    return (_backward_on_gpu if is_on_gpu else _backward_with_torch)(input, *arguments)
