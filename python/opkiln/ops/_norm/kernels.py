"""Plans RMSNorm and LayerNorm over checked rows: kernels/norm on a GPU, and torch elsewhere."""

import math

import torch

from opkiln._core.plan import Plan
from opkiln._core.row_kernels import RowKernels, operand
from opkiln._core.symbols import smaller
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._column_sums import FEW_ROWS, column_sums
from opkiln.ops._norm import fallback

_NORM, _NORM_OF_SUM = RowKernels("norm", "norm"), RowKernels("norm", "norm_of_sum")
_RMS_BACKWARD = RowKernels("norm", "rms_norm_backward", is_persistent=True)
_LAYER_BACKWARD = RowKernels("norm", "layer_norm_backward", is_persistent=True)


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
) -> None:
    """Writes LayerNorm if `is_centered`, or else RMSNorm, of each row of `input + residual`.

    `output`, `sum` and `statistics` are contiguous, and are written. `statistics` is float32 [rows,
    2]: each row's mean and reciprocal standard deviation.
    """
    if not input.numel():
        return
    if plan.gpu is None:
        tensors = input, residual, weight, bias, output, sum, statistics
        plan.call(fallback.normalize, width, eps, is_centered, *tensors)
        return
    (_NORM if residual is None else _NORM_OF_SUM).launch(
        plan,
        input.numel() // width,
        width,
        input=input,
        residual=residual,
        output=output,
        sum=sum,
        weight=weight,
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
) -> tuple[TensorSpec | None, ...]:
    """Returns the gradients of the input, the weight and the bias; without a dtype, one is absent.

    `input` is what was normalized, over its last `dims` dimensions.
    """
    shape, input_grad = input.shape[-dims:], plan.new_like(input)
    dtypes = weight_grad_dtype, bias_grad_dtype
    if not input.numel():
        zeros = (plan.zeros(shape, each) if each else plan.absent(input.dtype) for each in dtypes)
        return input_grad, *zeros
    width = math.prod(shape)
    rows = input.numel() // width
    if statistics.shape != (rows, 2):
        raise ValueError(f"statistics must have the shape {(rows, 2)}, not {statistics.shape}.")

    def new_terms(count: int) -> list[TensorSpec | None]:
        """Allocates the matrices whose columns add up to the gradients of weight and bias."""
        return [plan.new((count, width), torch.float32) if dtype else None for dtype in dtypes]

    if plan.gpu is None:
        terms, saved = new_terms(rows), (input, output_grad, sum_grad, weight, statistics)
        plan.call(fallback.backward, is_centered, *saved, input_grad, *terms)
    else:
        launch = (_LAYER_BACKWARD if is_centered else _RMS_BACKWARD).choose(
            plan,
            rows,
            width,
            input=input,
            output_grad=output_grad,
            sum_grad=sum_grad,
            input_grad=input_grad,
            weight=weight,
            statistics=plan.aligned(plan.dense(statistics, torch.float32).view(2 * rows)),
            inverse_width=1 / width,
        )
        writable = {None, torch.float32, *([input.dtype] if launch.is_resident else [])}
        if any(dtypes) and set(dtypes) <= writable and rows <= FEW_ROWS:
            grads = [plan.new(shape, dtype) if dtype else None for dtype in dtypes]
            totals = [operand(each and each.view(1, width)) for each in grads]
            launch.in_one_group().submit(weight_totals=totals[0], bias_totals=totals[1])
            return input_grad, *(each or plan.absent(input.dtype) for each in grads)
        terms = new_terms(smaller(launch.grid.groups, rows))
        launch.submit(weight_totals=operand(terms[0]), bias_totals=operand(terms[1]))
    return input_grad, *(
        column_sums(plan, each, dtype, shape) if each and dtype else plan.absent(input.dtype)
        for each, dtype in zip(terms, dtypes, strict=True)
    )
