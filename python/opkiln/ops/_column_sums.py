"""Sums the rows of a matrix in fp32, deterministically: the order depends only on the shape."""

import torch

from opkiln import _placement
from opkiln._core import launch, row_launch
from opkiln._core.dtypes import ceil_div
from opkiln._core.launch_cache import cached_launch

_THREADS, _COLUMNS_IN_BLOCK = 512, 32
# A taller matrix takes two steps, so that a narrow one still fills the GPU.
_ROWS_IN_CHUNK = 4096


@cached_launch
def column_sums(matrix: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Returns each column's sum, viewed as `shape`. `matrix` is not empty, and has dense rows."""
    place = _placement.placement(matrix)
    if place is None:
        return matrix.sum(0, dtype=torch.float32).to(dtype).view(shape)
    rows, width = matrix.shape
    chunks, blocks_in_chunk = ceil_div(rows, _ROWS_IN_CHUNK), ceil_div(width, _COLUMNS_IN_BLOCK)
    sums = matrix.new_empty((chunks, width), dtype=dtype if chunks == 1 else torch.float32)
    operands = *row_launch.operand(matrix), *row_launch.operand(sums)
    fields = *operands, width, rows, _ROWS_IN_CHUNK, blocks_in_chunk
    blocks = chunks * blocks_in_chunk
    launch.on_gpu(place, "column_sums", blocks, _THREADS, "ColumnSums", fields, "column_sums")
    return sums.view(shape) if chunks == 1 else column_sums(sums, dtype, shape)
