"""A grouped GEMM: each run of a matrix's rows is multiplied by weights of its own."""

from torch import Tensor

from opkiln._core import checks
from opkiln._core.dtypes import ceil_div
from opkiln._core.plan import Plan
from opkiln._core.symbols import smaller
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._activation import FUNCTIONS

# The most rows in an average group for which each kernel is the quickest, as measured on an H100.
_SHORT, _MEDIUM = 16, 128
_MAX_INDEX = 2**31 - 1


def _with_torch(
    input: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, function: str, output: Tensor
) -> None:
    first = 0
    for group, end in enumerate(ends.clamp(min=0).tolist()):
        if end > first:
            sums = input[first:end].float() @ weights[group].float()
            output[first:end] = FUNCTIONS[function](sums if bias is None else sums + bias[group])
        first = end


def _padded_size(size: int) -> int:
    return ceil_div(size, checks.ALIGNMENT) * checks.ALIGNMENT if size else checks.ALIGNMENT


def _corner(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    return spec.as_strided(shape, spec.strides)


def _padded(plan: Plan, spec: TensorSpec, *shape: int) -> TensorSpec:
    """Returns a tensor of `shape` with aligned rows, in which zeros follow the values."""
    if spec.shape == shape:
        is_near = spec.stride(-2) * spec.itemsize <= _MAX_INDEX
        return plan.aligned(spec if is_near else plan.dense(spec))
    whole = plan.zeros(shape, spec.dtype)
    plan.copy(_corner(whole, spec.shape), spec)
    return whole


def _launch(
    plan: Plan,
    input: TensorSpec,
    weights: TensorSpec,
    bias: TensorSpec | None,
    ends: TensorSpec,
    function: str,
    output: TensorSpec,
) -> None:
    """The kernels move 16 bytes at a time, so other widths and alignments go through copies."""
    dtype, rows, groups = checks.dtype_name("input", input), input.size(0), weights.size(0)
    if rows > _MAX_INDEX:
        raise ValueError(f"input may have 2^31 - 1 rows, not {rows}; split it.")
    depth, columns = map(_padded_size, weights.shape[1:])
    input, weights = (
        _padded(plan, input, rows, depth),
        _padded(plan, weights, groups, depth, columns),
    )
    written = _padded(plan, output, rows, columns)

    height = (
        "short" if rows <= _SHORT * groups else "medium" if rows <= _MEDIUM * groups else "tall"
    )
    kernel = plan.kernel("grouped_gemm", f"grouped_gemm_{height}_{dtype}")
    # At worst, each group that has any rows ends with a block that has only one.
    in_block = kernel.geometry["rows_in_block"]
    panels = (rows + smaller(rows, groups) * (in_block - 1)) // in_block
    plan.launch(
        kernel,
        panels * ceil_div(columns, kernel.geometry["columns_in_block"]),
        input=input,
        weights=weights,
        bias=bias and _padded(plan, plan.dense(bias), groups, columns),
        ends=plan.dense(ends),
        output=written,
        group_stride=weights.stride(0) * weights.itemsize,
        input_stride=input.stride(0) * input.itemsize,
        weight_stride=weights.stride(1) * weights.itemsize,
        rows=rows,
        depth=depth,
        columns=columns,
        groups=groups,
        function=list(FUNCTIONS).index(function),
    )
    if written is not output:
        plan.copy(output, _corner(written, output.shape))


def grouped_gemm(
    plan: Plan,
    input: TensorSpec,
    weights: TensorSpec,
    bias: TensorSpec | None,
    ends: TensorSpec,
    function: str,
    output: TensorSpec,
) -> None:
    """Writes `function(input @ weights[g] + bias[g])` for the rows from `ends[g - 1]` to `ends[g]`.

    `input` is [rows, depth], `weights` [groups, depth, columns], `bias` [groups, columns] and
    `ends` int64 [groups], which has all been checked. `output` is contiguous, and its rows after
    the last group keep their values.
    """
    if plan.gpu is None:
        plan.call(_with_torch, input, weights, bias, ends, function, output)
    elif output.numel() * ends.numel():
        _launch(plan, input, weights, bias, ends, function, output)
