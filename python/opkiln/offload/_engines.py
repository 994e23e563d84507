"""Chooses between io_uring and plain threads. It needs no torch."""

import os
import warnings
from typing import NamedTuple

from opkiln import _native, _requirements

_SWITCH = "OPKILN_IO_URING"
# No drive gains from more. Larger settings are taken as these.
_MOST_THREADS = 128
_MOST_RING_DEPTH = 1024


class Shape(NamedTuple):
    block_bytes: int  # What one read or write of the drive moves.
    queue_depth: int  # How many of those each thread keeps under way.
    threads: int


def why_no_io_uring() -> str | None:
    if _requirements.is_turned_off(_SWITCH, os.environ):
        return f"{_SWITCH} turns io_uring off"
    try:
        _native.Engine.open(block_bytes=1, threads=1, ring_depth=1).close()
    except OSError as error:
        return f"the kernel refuses io_uring ({error.strerror})"
    return None


def start(shape: Shape) -> _native.Engine:
    if why_no_io_uring() is None:
        threads, depth = min(shape.threads, _MOST_THREADS), min(shape.queue_depth, _MOST_RING_DEPTH)
        try:
            return _native.Engine.open(shape.block_bytes, threads, depth)
        except OSError as error:  # Before Linux 5.12, rings count against the memlock limit.
            warnings.warn(
                f"opkiln uses threads, as it got no io_uring of depth {depth} ({error.strerror}).",
                stacklevel=1,
            )
    threads = min(shape.threads * shape.queue_depth, _MOST_THREADS)
    return _native.Engine.open(shape.block_bytes, threads, ring_depth=0)
