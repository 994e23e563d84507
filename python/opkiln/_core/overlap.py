"""Finds whether strided tensors overlap in memory, with each other or with themselves."""

import functools
import math
from collections.abc import Iterator, Sequence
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
    return _first_to_collide(_from_zero([a, b]), 1) is not None


def tensors_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.numel() > 0 < b.numel() and footprints_overlap(footprint(a), footprint(b))


def repeats_itself(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and footprint(tensor).repeats_itself


def find_overlap(footprints: Sequence[Footprint], written: Sequence[bool]) -> list[int] | None:
    """Returns the indices of two footprints that overlap, of which one at least is written.

    The work grows with the number of footprints, and not with the number of pairs, even if they are
    all interleaved in one buffer.
    """
    for cluster in _clusters(footprints):
        cluster.sort(key=written.__getitem__)
        members = [footprints[index] for index in cluster]
        first_written = sum(not written[index] for index in cluster)
        if len(cluster) == 1 or first_written == len(cluster):
            continue
        if all(member.is_dense for member in members):
            position: int | None = first_written
        else:
            position = _first_to_collide(_from_zero(members), first_written)
        if position is not None:
            culprit = cluster.pop(position)
            other = next(i for i in cluster if footprints_overlap(footprints[i], members[position]))
            return sorted([culprit, other], key=lambda index: (footprints[index].begin, index))
    return None


def _clusters(footprints: Sequence[Footprint]) -> Iterator[list[int]]:
    """Yields the indices of each run of footprints whose spans of memory reach into each other."""
    cluster: list[int] = []
    end = 0
    for index in sorted(range(len(footprints)), key=lambda index: footprints[index].begin):
        if cluster and footprints[index].begin >= end:
            yield cluster
            cluster = []
        cluster.append(index)
        end = max(end, footprints[index].end)
    if cluster:
        yield cluster


def _from_zero(footprints: Sequence[Footprint]) -> tuple[Footprint, ...]:
    """Moves the footprints together, so that like arrangements share an entry in the cache."""
    origin = min(each.begin for each in footprints)
    return tuple(each._replace(begin=each.begin - origin) for each in footprints)


@functools.lru_cache(maxsize=4096)
def _first_to_collide(footprints: tuple[Footprint, ...], start: int) -> int | None:
    """Returns the first position from `start` on whose footprint overlaps an earlier one.

    It marks each footprint's elements in a bitmap, as views can interleave and never touch.
    """
    unit = math.gcd(*(number for each in footprints for number in (each.begin, each.element_bytes)))
    size = max(each.end for each in footprints) // unit
    canvas = torch.zeros(size, dtype=torch.bool, device="cpu")
    for position, each in enumerate(footprints):
        lengths = [length for _, length in each.axes] + [each.element_bytes // unit]
        strides = [stride // unit for stride, _ in each.axes] + [1]
        cells = canvas.as_strided(lengths, strides, each.begin // unit)
        if position >= start and cells.any():
            return position
        cells.fill_(True)
    return None
