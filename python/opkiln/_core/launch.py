"""Launches a kernel on a tensor's stream, with its struct given as a sequence of fields."""

import contextvars
import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from opkiln import _native
from opkiln._placement import Placement

MAX_THREADS_IN_GRID = 2**32 - 1  # HIP refuses a larger launch.
_queue_of_stream = functools.lru_cache(maxsize=64)(_native.Queue.of_stream)


@functools.cache
def _layout(name: str) -> tuple[struct.Struct, list[str]]:
    size, fields = _native.struct_layout(name)
    formats = ""
    for _, code, offset in fields:
        formats += f"{offset - struct.calcsize(formats)}x{code}"
    formats += f"{size - struct.calcsize(formats)}x"
    return struct.Struct(formats), [field for field, _, _ in fields]


@functools.cache
def packer(name: str) -> struct.Struct:
    """Returns a kernel struct's packer, which takes fields in order and is quicker than `pack`."""
    return _layout(name)[0]


def pointer_fields(name: str) -> list[int]:
    """Returns the positions of the pointers among a kernel struct's fields."""
    return [at for at, (_, code, _) in enumerate(_native.struct_layout(name)[1]) if code == "P"]


def pack(name: str, /, **values: float) -> bytes:
    """Packs a kernel struct from named fields, inner structs' too. Pointers are addresses."""
    layout, fields = _layout(name)
    if len(values) != len(fields):
        raise KeyError(f"{name} has the fields {fields}, not {list(values)}")
    return layout.pack(*map(values.__getitem__, fields))


def queue(place: Placement | None) -> _native.Queue:
    if place is None:
        return _native.Queue.of_cpu(torch.get_num_threads())
    return _queue_of_stream(place.stream)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Launch(NamedTuple):
    """One kernel launch: the queue, the grid, and the name and fields of the argument struct."""

    queue: _native.Queue
    kernel: _native.Kernel
    blocks: int
    threads: int
    struct: str
    fields: Sequence[float]


recording: contextvars.ContextVar[list[Launch] | None] = contextvars.ContextVar("", default=None)


def submit(it: Launch) -> None:
    """Queues a launch, and records it if `cached_launch` is watching the call."""
    it.queue.launch(it.kernel, it.blocks, it.threads, packer(it.struct).pack(*it.fields))
    if (launches := recording.get()) is not None:
        launches.append(it)


def on_gpu(
    place: Placement,
    name: str,
    blocks: int,
    threads: int,
    struct: str,
    fields: Sequence[float],
    family: str | None = None,
) -> None:
    """Launches the kernel `name`. Its `family` defaults to the first word of that name."""
    if blocks * threads > MAX_THREADS_IN_GRID:
        raise ValueError(f"{name} would need {blocks} blocks, which is too many; split the batch.")
    kernel = place.device.kernel(family or name.partition("_")[0], name)
    submit(Launch(queue(place), kernel, blocks, threads, struct, fields))
