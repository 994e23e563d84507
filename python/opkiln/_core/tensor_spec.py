"""What a planner knows of a tensor: its dtype and layout, and nothing of its values."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, final, overload

import torch

from opkiln._core.symbols import larger, smaller

Shape = tuple[int, ...]


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides, covered = [], 1
    for size in reversed(shape):
        strides.append(covered)
        covered *= larger(size, 1)
    return tuple(strides[::-1])


class Base(NamedTuple):
    """An argument or an allocation, which a running plan holds in one of its slots."""

    slot: int
    address: int | None = None  # An allocation has none yet, but torch will align it.
    storage_offset: int = 0


@final
@dataclasses.dataclass(frozen=True, eq=False)
class TensorSpec:
    """A tensor in a plan, or a view of one. Its sizes, strides and offset may be symbols.

    The methods are those of `torch.Tensor` that describe or view it. Whatever touches values is a
    step, and must be asked of the plan.
    """

    base: Base
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0  # The elements from the first of the base to the first of this view.
    is_lazy: bool = False  # Whether the memory holds the negatives or conjugates of the values.
    is_view: bool = False
    _is_contiguous: bool | None = None  # It is None if only the strides can tell.

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.numel() * self.itemsize

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def size(self, dim: int) -> int:
        return self.shape[dim]

    @overload
    def stride(self) -> Shape: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_contiguous(self) -> bool:
        if self._is_contiguous is not None:
            return self._is_contiguous
        wanted = contiguous_strides(self.shape)
        is_so = True
        for size, stride, other in zip(self.shape, self.strides, wanted, strict=True):
            is_so &= (stride == other) | (size == 1)
        return bool(is_so | (self.numel() == 0))

    def is_dense(self) -> bool:
        """Whether a kernel can read the values one after another."""
        return not self.is_lazy and self.is_contiguous()

    def low_bits(self, *strides: int) -> int:
        """Returns a number with the alignment in bytes that the address and `strides` all have."""
        address = (self.base.address or 0) + self.offset * self.itemsize
        return functools.reduce(operator.or_, (each * self.itemsize for each in strides), address)

    def as_strided(
        self, shape: Sequence[int], strides: Sequence[int], skip: int = 0
    ) -> "TensorSpec":
        """Returns a view that starts `skip` elements after this one."""
        offset = self.offset + skip
        return TensorSpec(
            self.base, self.dtype, tuple(shape), tuple(strides), offset, self.is_lazy, True
        )

    def view(self, *shape: int) -> "TensorSpec":
        """Takes every size, with no -1. The tensor must be contiguous."""
        if not self.is_contiguous() or math.prod(shape) != self.numel():
            raise ValueError(f"{self.shape} with strides {self.strides} has no view {shape}.")
        viewed = self.as_strided(shape, contiguous_strides(shape))
        return dataclasses.replace(viewed, _is_contiguous=True)

    def view_as_rows(self, width: int) -> "TensorSpec | None":
        """Returns a view as a matrix with dense rows, or None if the strides do not allow one."""
        rows = self.numel() // width
        if self.is_lazy or self.is_contiguous():
            return None if self.is_lazy else self.view(rows, width)
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
        covered = 1
        while axes and covered != width and axes[-1][1] == covered:
            covered *= axes.pop()[0]
        if covered != width or not axes:
            return None
        row_stride = covered = axes[-1][1]
        while axes and axes[-1][1] == covered:
            covered *= axes.pop()[0]
        return None if axes else self.as_strided((rows, width), (row_stride, 1))

    def unflatten(self, dim: int, sizes: tuple[int, int]) -> "TensorSpec":
        """Splits one dimension, which is not counted from the end, into two."""
        shape, strides = list(self.shape), list(self.strides)
        if math.prod(sizes) != shape[dim]:
            raise ValueError(f"Dimension {dim} of {self.shape} does not split into {sizes}.")
        shape[dim : dim + 1], strides[dim:dim] = sizes, [sizes[1] * strides[dim]]
        return self.as_strided(shape, strides)

    def permute(self, *dims: int) -> "TensorSpec":
        return self.as_strided([self.shape[at] for at in dims], [self.strides[at] for at in dims])

    def transpose(self, first: int, second: int) -> "TensorSpec":
        dims = list(range(self.dim()))
        dims[first], dims[second] = dims[second], dims[first]
        return self.permute(*dims)

    def t(self) -> "TensorSpec":
        return self.transpose(0, 1)

    def narrow(self, dim: int, start: int, length: int) -> "TensorSpec":
        """Like a slice, this stops at the end of the dimension."""
        shape = list(self.shape)
        shape[dim] = smaller(length, shape[dim] - start)
        return self.as_strided(shape, self.strides, start * self.strides[dim])

    def select(self, dim: int, index: int) -> "TensorSpec":
        shape, strides = list(self.shape), list(self.strides)
        del shape[dim]
        return self.as_strided(shape, strides, index * strides.pop(dim))

    def unsqueeze(self, dim: int) -> "TensorSpec":
        dim %= self.dim() + 1
        shape, strides = list(self.shape), list(self.strides)
        strides.insert(dim, shape[dim] * strides[dim] if dim < len(shape) else 1)
        shape.insert(dim, 1)
        return self.as_strided(shape, strides)


# Checks take either: a spec when a call is planned, and a tensor when it is traced.
AnyTensor = torch.Tensor | TensorSpec
