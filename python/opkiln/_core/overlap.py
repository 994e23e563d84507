"""Finds whether strided tensors overlap in memory, with each other or with themselves."""

import functools
import math
from typing import NamedTuple

import torch


class Footprint(NamedTuple):
    """The bytes that a tensor's elements take."""

    begin: int
    element_bytes: int
    axes: tuple[tuple[int, int], ...]  # Stride in bytes and length, finest first; none of length 1.

    @property
    def end(self) -> int:
        last = sum(stride * (length - 1) for stride, length in self.axes)
        return self.begin + last + self.element_bytes

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their span of memory, with no gap and no repeat."""
        size = math.prod(length for _, length in self.axes)
        return self.end - self.begin == size * self.element_bytes and not self.repeats_itself

    @property
    def repeats_itself(self) -> bool:
        """Whether two elements share memory.

        A false yes is possible, but only for strides that no slice or permutation has.
        """
        spanned = self.element_bytes
        for stride, length in self.axes:
            if stride < spanned:
                return True
            spanned += stride * (length - 1)
        return False


def footprint(tensor: torch.Tensor) -> Footprint:
    """Returns the bytes that a tensor takes. The tensor must not be empty."""
    size = tensor.element_size()
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    axes = sorted((stride * size, length) for stride, length in pairs if length > 1)
    return Footprint(tensor.data_ptr(), size, tuple(axes))


def footprints_overlap(a: Footprint, b: Footprint) -> bool:
    if a.end <= b.begin or b.end <= a.begin:
        return False
    if a.is_dense and b.is_dense:
        return True
    origin = min(a.begin, b.begin)
    return _collide(a._replace(begin=a.begin - origin), b._replace(begin=b.begin - origin))


@functools.lru_cache(maxsize=4096)
def _collide(a: Footprint, b: Footprint) -> bool:
    """Marks each footprint's elements in a bitmap, as views can interleave and never touch."""
    unit = math.gcd(a.begin, b.begin, a.element_bytes, b.element_bytes)
    canvas = torch.zeros(max(a.end, b.end) // unit, dtype=torch.bool, device="cpu")

    def cells(shape: Footprint) -> torch.Tensor:
        lengths = [length for _, length in shape.axes] + [shape.element_bytes // unit]
        strides = [stride // unit for stride, _ in shape.axes] + [1]
        return canvas.as_strided(lengths, strides, shape.begin // unit)

    cells(a).fill_(True)
    return bool(cells(b).any())
