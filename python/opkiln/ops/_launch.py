"""Launches a kernel on a tensor's stream, with its struct given as a sequence of fields."""

import functools
from collections.abc import Sequence

import torch

from opkiln import _native
from opkiln._placement import Placement
from opkiln.ops import _repeats
from opkiln.ops._grids import MAX_THREADS_IN_GRID

_queue_of_stream = functools.lru_cache(maxsize=64)(_native.Queue.of_stream)


def queue(place: Placement | None) -> _native.Queue:
    if place is None:
        return _native.Queue.of_cpu(torch.get_num_threads())
    return _queue_of_stream(place.stream)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def on_gpu(
    place: Placement,
    name: str,
    blocks: int,
    threads: int,
    struct: str,
    fields: Sequence[float],
    family: str | None = None,
) -> None:
    """By default, the kernel's name starts with its family's."""
    if blocks * threads > MAX_THREADS_IN_GRID:
        raise ValueError(f"{name} would need {blocks} blocks, which is too many; split the batch.")
    kernel = place.device.kernel(family or name.partition("_")[0], name)
    _repeats.launch(_repeats.Launch(queue(place), kernel, blocks, threads, struct, fields))
