"""Sums the rows of a matrix in fp32, deterministically: the order depends only on the shape."""

import torch
from torch import Tensor

from opkiln._core.dtypes import ceil_div
from opkiln._core.plan import Plan
from opkiln._core.row_kernels import operand
from opkiln._core.tensor_spec import Shape, TensorSpec

# Up to this many rows, the kernel that has the terms adds them up itself, one row after another.
# That takes the GPU about as long as a second launch would, and spares the host.
FEW_ROWS = 8
# A taller matrix takes two steps, so that a narrow one still fills the GPU.
_ROWS_IN_CHUNK = 8192


def _with_torch(matrix: Tensor, sums: Tensor) -> None:
    sums.copy_(matrix.sum(0, dtype=torch.float32).view(sums.shape))


def column_sums(plan: Plan, matrix: TensorSpec, dtype: torch.dtype, shape: Shape) -> TensorSpec:
    """Returns each column's sum, in a tensor of `shape`. `matrix` has dense rows, one at least."""
    if plan.gpu is None:
        plan.call(_with_torch, matrix, sums := plan.new(shape, dtype))
        return sums
    kernel, (rows, width) = plan.kernel("column_sums", "column_sums"), matrix.shape
    chunks = ceil_div(rows, _ROWS_IN_CHUNK)
    blocks_in_chunk = ceil_div(width, kernel.geometry["columns_in_block"])
    sums = plan.new(shape, dtype) if chunks == 1 else plan.new((chunks, width), torch.float32)
    plan.launch(
        kernel,
        chunks * blocks_in_chunk,
        input=operand(matrix),
        output=operand(sums.view(chunks, width)),
        width=width,
        rows=rows,
        rows_in_chunk=_ROWS_IN_CHUNK,
        blocks_in_chunk=blocks_in_chunk,
    )
    return sums if chunks == 1 else column_sums(plan, sums, dtype, shape)
