"""Plans launches of the row kernels of kernels/rows/row.h.

A row group is the threads that share a row. Each kernel has a resident form, which keeps an aligned
row in registers, and a streamed form, which takes any row and reads it in every pass.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from opkiln._core import kernel as kernels
from opkiln._core.dtypes import DTYPE_CODES, DTYPES, ceil_div
from opkiln._core.kernel import MAX_THREADS_IN_GRID, Kernel
from opkiln._core.plan import WIDEST_ACCESS, Plan
from opkiln._core.symbols import smaller
from opkiln._core.tensor_spec import TensorSpec

_THREADS_OF_SMALL_GROUPS = 128
_CPU_SEGMENT_WIDTH = 2**14
_MATRIX, _VECTOR = "rows::Operand", "rows::PerColumn"


class Grid(NamedTuple):
    """How rows are divided among row groups. The fields are those of the kernels' `rows::Grid`."""

    width: int
    segment_width: int
    segments: int
    rows: int
    lanes: int
    group_shift: int
    groups_in_block: int
    groups: int

    @property
    def blocks(self) -> int:
        return self.groups // self.groups_in_block

    @property
    def threads(self) -> int:
        return self.lanes * self.groups_in_block


def _checked(grid: Grid) -> Grid:
    if grid.groups * grid.lanes > MAX_THREADS_IN_GRID or grid.rows > MAX_THREADS_IN_GRID:
        raise ValueError(
            f"{grid.rows} rows of {grid.width} take more than 2^32 threads; split the tensor."
        )
    return grid


def grid_on_gpu(
    rows: int,
    width: int,
    *,
    per_thread: int,
    max_lanes: int,
    wave_size: int,
    splits_rows: bool,
    processors: int | None = None,
) -> Grid:
    """Plans a grid in which each thread has `per_thread` columns.

    A row that would take more than `max_lanes` threads is split if `splits_rows`, and otherwise
    each thread gets more columns. Given `processors`, the grid has about as many row groups as they
    hold at once, and each group takes several rows.
    """
    wanted = ceil_div(width, per_thread)
    segments = ceil_div(wanted, max_lanes) if splits_rows else 1
    wanted = smaller(ceil_div(wanted, segments), max_lanes)
    if wanted <= wave_size:
        shift = (wanted - 1).bit_length()
        lanes = 1 << shift
        groups_in_block = _THREADS_OF_SMALL_GROUPS // lanes
    else:
        shift, lanes, groups_in_block = 31, ceil_div(wanted, wave_size) * wave_size, 1
    segment_width = smaller(lanes * per_thread, width) if splits_rows else width
    segments = ceil_div(width, segment_width)

    blocks = ceil_div(rows * segments, groups_in_block)
    if processors is not None:
        # `max_lanes` threads roughly fill one processor's registers. No block waits for another, so
        # any that do not fit, as on RDNA's smaller register files, run afterwards.
        blocks = smaller(blocks, max_lanes // (lanes * groups_in_block) * processors)
    groups = blocks * groups_in_block
    return _checked(
        Grid(width, segment_width, segments, rows, lanes, shift, groups_in_block, groups)
    )


def grid_on_cpu(rows: int, width: int, *, splits_rows: bool) -> Grid:
    segment_width = _CPU_SEGMENT_WIDTH if splits_rows else width
    segments = ceil_div(width, segment_width)
    return _checked(Grid(width, segment_width, segments, rows, 1, 0, 1, rows * segments))


class Operand(NamedTuple):
    """The kernels' `rows::Operand`."""

    address: TensorSpec
    row_stride: int
    dtype: int


def operand(matrix: TensorSpec | None) -> Operand | None:
    """Describes a tensor of two dimensions, with dense rows."""
    return matrix and Operand(matrix, matrix.stride(0) * matrix.itemsize, DTYPE_CODES[matrix.dtype])


class RowLaunch(NamedTuple):
    """A launch whose kernel and grid are chosen."""

    plan: Plan
    kernel: Kernel
    grid: Grid
    fields: Mapping[str, Any]

    @property
    def is_resident(self) -> bool:
        return not self.kernel.name.endswith("_streamed")

    def in_one_group(self) -> "RowLaunch":
        """Returns the launch of a persistent kernel in which one block takes every row in turn."""
        assert self.plan.gpu is not None
        wave_size = self.plan.gpu.wave_size
        lanes = ceil_div(self.grid.lanes, wave_size) * wave_size
        grid = self.grid._replace(lanes=lanes, group_shift=31, groups_in_block=1, groups=1)
        return self._replace(grid=grid)

    def submit(self, **other_fields: Any) -> None:
        plan, kernel, grid, fields = self
        plan.launch(kernel, grid.blocks, grid.threads, grid=grid, **fields, **other_fields)


@dataclasses.dataclass(frozen=True)
class RowKernels:
    """The kernels of one OPKILN_ROW_KERNELS."""

    family: str
    name: str
    is_persistent: bool = False  # Each row group loops over rows.

    def launch(self, plan: Plan, rows: int, width: int, /, **fields: Any) -> None:
        """Launches the best form of the kernel, unless there is nothing to do.

        A `rows::Operand` takes any tensor of `rows * width` elements, and a `rows::PerColumn` any
        of `width`, or None. One that the kernel writes must be contiguous. `streamed=True` rules
        out the resident forms.
        """
        if rows * width:
            self.choose(plan, rows, width, **fields).submit()

    def choose(
        self, plan: Plan, rows: int, width: int, /, *, streamed: bool = False, **fields: Any
    ) -> RowLaunch:
        """Takes what `launch` does, but leaves room for fields that depend on the grid."""
        kernel = plan.kernel(self.family, f"{self.name}_streamed")
        matrices: list[TensorSpec] = []
        vectors: list[TensorSpec] = []
        for name, field in kernel.arguments.fields.items():
            if field.type in (_MATRIX, _VECTOR) and isinstance(fields.get(name), TensorSpec):
                is_matrix = field.type == _MATRIX
                spec = self._as_rows(plan, name, fields[name], rows if is_matrix else 1, width)
                spec = spec if is_matrix else spec.as_strided(spec.shape, (0, 1))
                (matrices if is_matrix else vectors).append(spec)
                fields[name] = operand(spec)

        splits_rows = bool(kernel.geometry["splits_rows"])
        if plan.gpu is None:
            return RowLaunch(
                plan, kernel, grid_on_cpu(rows, width, splits_rows=splits_rows), fields
            )
        if not streamed:
            kernel = self._resident(plan, width, matrices, vectors) or kernel
        grid = grid_on_gpu(
            rows,
            width,
            per_thread=kernel.geometry["columns_in_thread"],
            max_lanes=kernel.threads,
            wave_size=plan.gpu.wave_size,
            splits_rows=splits_rows,
            processors=plan.gpu.processors if self.is_persistent else None,
        )
        return RowLaunch(plan, kernel, grid, fields)

    def _as_rows(
        self, plan: Plan, name: str, spec: TensorSpec, rows: int, width: int
    ) -> TensorSpec:
        """A traced call skips the other checks, and a saved tensor may have shrunk since them."""
        if spec.numel() != rows * width:
            raise ValueError(
                f"{self.name} needs as {name} a tensor of {rows * width} elements, and has one of "
                f"{spec.numel()}; has it changed since it was saved or traced?"
            )
        if spec.dtype not in DTYPES:
            raise TypeError(f"{self.name} cannot take {spec.dtype} as its {name}; convert it.")
        return plan.as_rows(spec, width)

    def _resident(
        self, plan: Plan, width: int, matrices: list[TensorSpec], vectors: list[TensorSpec]
    ) -> Kernel | None:
        """Returns the resident kernel, if there is one that suits these operands."""
        dtypes: set[torch.dtype] = {each.dtype for each in matrices}
        if len(dtypes) != 1 or not {each.dtype for each in vectors} <= {*dtypes, torch.float32}:
            return None
        (dtype,) = dtypes
        if not kernels.exists(name := f"{self.name}_{DTYPES[dtype]}"):
            return None
        kernel, low_bits = plan.kernel(self.family, name), width * dtype.itemsize
        for each in (*matrices, *vectors):
            low_bits |= each.low_bits(each.stride(0))
        most_columns = kernel.geometry["columns_in_thread"] * kernel.threads
        fits = kernel.geometry["splits_rows"] or width <= most_columns
        return kernel if (low_bits % WIDEST_ACCESS == 0) & fits else None
