"""One rank's part in an all-reduce through a segment of shared memory.

The segment is an anonymous file (a memfd), so it cannot collide with another job's, and it is freed
when the last rank exits.
"""

import ctypes
import fcntl
import mmap
import os
import threading
import weakref

import torch

from opkiln import _cpu, _native
from opkiln._core.dtypes import DTYPES

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)

# For each dtype, the native code takes the element size, a number that ranks compare, and the
# kernel.
FORMATS = {
    dtype: (dtype.itemsize, number, _cpu.BEST.kernel("all_reduce", f"sum_ranks_{name}"))
    for number, (dtype, name) in enumerate(DTYPES.items())
}


def create(label: str, ranks: int) -> int:
    """Returns the descriptor of a new segment. /proc shows `label` as its name."""
    # conda's Python lacks os.memfd_create.
    descriptor: int = _libc.memfd_create(label.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, _native.Segment.bytes_for(ranks))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Member:
    """One rank's mapping of the segment, which takes ownership of the descriptor.

    It holds a file lock, from which the other ranks know that this rank is alive.
    """

    def __init__(self, descriptor: int, rank: int, ranks: int, cores: int, seconds: float) -> None:
        """`cores` is the total of all ranks. `seconds` is how long to wait for a live but late
        rank.
        """
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._memory = mmap.mmap(descriptor, _native.Segment.bytes_for(ranks))
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._sum = _native.Segment(address, descriptor, rank, ranks, cores >= ranks).sum
        self._rank, self._threads, self._seconds = rank, max(cores // ranks, 1), seconds
        self._lock = threading.Lock()

    def sum(self, tensor: torch.Tensor) -> None:
        """Sums a contiguous host tensor over all ranks, in place. `FORMATS` lists its dtypes."""
        size, number, kernel = FORMATS[tensor.dtype]
        threads = min(self._threads, torch.get_num_threads())
        with self._lock:
            failure = self._sum(
                tensor.data_ptr(), tensor.numel(), size, number, kernel, threads, self._seconds
            )
        if failure is not None:
            raise RuntimeError(f"The all-reduce failed: {self._explain(tensor, *failure)}.")

    def _explain(self, tensor: torch.Tensor, kind: str, rank: int) -> str:
        if kind == "differs":
            own = f"{tensor.numel()} elements of {tensor.dtype}"
            return f"rank {rank} did not pass {own}, as this one did"
        if rank == self._rank:
            return f"this rank waited {self._seconds:g} s for the others, or an earlier one failed"
        return f"rank {rank} has died or given up"
