"""Plans RMSNorm and LayerNorm over checked rows: kernels/norm on a GPU, and torch elsewhere."""

import math
from typing import Any

import torch

from opkiln._core.dtypes import ceil_div
from opkiln._core.plan import Plan
from opkiln._core.row_kernels import RowKernels, RowLaunch, operand
from opkiln._core.symbols import smaller
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._column_sums import FEW_ROWS, column_sums
from opkiln.ops._norm import fallback

_NORM, _NORM_OF_SUM = RowKernels("norm", "norm"), RowKernels("norm", "norm_of_sum")
_RMS_BACKWARD = RowKernels("norm", "rms_norm_backward", is_persistent=True)
_LAYER_BACKWARD = RowKernels("norm", "layer_norm_backward", is_persistent=True)


def _by_head(
    plan: Plan, weight: TensorSpec | None, width: int, offset: float
) -> tuple[int, dict[str, Any]]:
    """Returns how many heads have weights of their own, and the kernels' fields for the weight."""
    heads = 1
    if weight and weight.numel() > width and weight.numel() % width == 0:
        heads = weight.numel() // width
        if weight.numel() >= 2**32:
            raise ValueError(f"weight must have fewer than 2^32 elements, not {weight.numel()}.")
        weight = plan.dense(weight).view(heads, width).select(0, 0)
    return heads, {
        "weight": weight,
        "weights": {"heads": heads, "offset": offset if weight else 0.0},
    }


def _with_one_head_for_each_group(launch: RowLaunch, heads: int) -> RowLaunch:
    """A row group steps by the number of groups, so the heads must divide that if it steps."""
    grid = launch.grid
    blocks = smaller(
        ceil_div(grid.blocks, heads) * heads, ceil_div(grid.rows, grid.groups_in_block)
    )
    return launch._replace(grid=grid._replace(groups=blocks * grid.groups_in_block))


def normalize(
    plan: Plan,
    width: int,
    eps: float,
    is_centered: bool,
    input: TensorSpec,
    residual: TensorSpec | None,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    output: TensorSpec,
    sum: TensorSpec | None = None,
    statistics: TensorSpec | None = None,
    *,
    weight_offset: float = 0.0,
) -> None:
    """Writes LayerNorm if `is_centered`, or else RMSNorm, of each row of `input + residual`.

    `output`, `sum` and `statistics` are contiguous, and are written. `statistics` is float32 [rows,
    2]: each row's mean and reciprocal standard deviation.
    """
    if not input.numel():
        return
    if plan.gpu is None:
        tensors = input, residual, weight, bias, output, sum, statistics
        plan.call(fallback.normalize, width, eps, is_centered, weight_offset, *tensors)
        return
    (_NORM if residual is None else _NORM_OF_SUM).launch(
        plan,
        input.numel() // width,
        width,
        input=input,
        residual=residual,
        output=output,
        sum=sum,
        **_by_head(plan, weight, width, weight_offset)[1],
        bias=bias,
        statistics=statistics,
        eps=eps,
        inverse_width=1 / width,
        is_centered=is_centered,
    )


def backward(
    plan: Plan,
    input: TensorSpec,
    dims: int,
    output_grad: TensorSpec,
    sum_grad: TensorSpec | None,
    weight: TensorSpec | None,
    statistics: TensorSpec,
    is_centered: bool,
    weight_grad_dtype: torch.dtype | None,
    bias_grad_dtype: torch.dtype | None,
    weight_offset: float = 0.0,
) -> tuple[TensorSpec | None, ...]:
    """Returns the gradients of the input, the weight and the bias; without a dtype, one is absent.

    `input` is what was normalized, over its last `dims` dimensions.
    """
    shape, input_grad = weight.shape if weight else input.shape[-dims:], plan.new_like(input)
    dtypes = weight_grad_dtype, bias_grad_dtype
    if not input.numel():
        zeros = (plan.zeros(shape, each) if each else plan.absent(input.dtype) for each in dtypes)
        return input_grad, *zeros
    width = math.prod(input.shape[-dims:])
    rows = input.numel() // width
    heads, of_weight = _by_head(plan, weight, width, weight_offset)
    if statistics.shape != (rows, 2):
        raise ValueError(f"statistics must have the shape {(rows, 2)}, not {statistics.shape}.")

    def new_terms(count: int) -> list[TensorSpec | None]:
        """Allocates the matrices whose columns add up to the gradients of weight and bias."""
        return [plan.new((count, width), torch.float32) if dtype else None for dtype in dtypes]

    if plan.gpu is None:
        terms, saved = new_terms(rows), (input, output_grad, sum_grad, weight, statistics)
        plan.call(fallback.backward, is_centered, weight_offset, *saved, input_grad, *terms)
    else:
        launch = (_LAYER_BACKWARD if is_centered else _RMS_BACKWARD).choose(
            plan,
            rows,
            width,
            input=input,
            output_grad=output_grad,
            sum_grad=sum_grad,
            input_grad=input_grad,
            **of_weight,
            statistics=plan.aligned(plan.dense(statistics, torch.float32).view(2 * rows)),
            inverse_width=1 / width,
        )
        writable = {None, torch.float32, *([input.dtype] if launch.is_resident else [])}
        if heads > 1:
            launch = _with_one_head_for_each_group(launch, heads)
        elif any(dtypes) and set(dtypes) <= writable and rows <= FEW_ROWS:
            grads = [plan.new(shape, dtype) if dtype else None for dtype in dtypes]
            totals = [operand(each and each.view(1, width)) for each in grads]
            launch.in_one_group().submit(weight_totals=totals[0], bias_totals=totals[1])
            return input_grad, *(each or plan.absent(input.dtype) for each in grads)
        terms = new_terms(smaller(launch.grid.groups, rows))
        launch.submit(weight_totals=operand(terms[0]), bias_totals=operand(terms[1]))
    terms = [each and each.view(each.size(0) // heads, heads * width) for each in terms]
    return input_grad, *(
        column_sums(plan, each, dtype, shape) if each and dtype else plan.absent(input.dtype)
        for each, dtype in zip(terms, dtypes, strict=True)
    )
