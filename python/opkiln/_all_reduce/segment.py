"""One rank's part in summing tensors through shared memory.

That memory is a file with no name, so it is in nobody's way and goes with the last of the ranks.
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

# What the native code takes of each dtype: its size, a number for it, and its kernel.
FORMATS = {
    dtype: (dtype.itemsize, number, _cpu.BEST.kernel("all_reduce", f"sum_ranks_{name}"))
    for number, (dtype, name) in enumerate(DTYPES.items())
}


def create(label: str, ranks: int) -> int:
    """Returns the descriptor of a new segment. /proc shows `label` as its name."""
    descriptor: int = _libc.memfd_create(label.encode(), _MFD_CLOEXEC)  # conda's `os` lacks it.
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
    """It takes over the descriptor. To the others, this rank is alive for as long as this is."""

    def __init__(self, descriptor: int, rank: int, ranks: int, cores: int, seconds: float) -> None:
        """All ranks together have `cores`. Each waits `seconds` for one that is alive but late."""
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._memory = mmap.mmap(descriptor, _native.Segment.bytes_for(ranks))
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._sum = _native.Segment(address, descriptor, rank, ranks, cores >= ranks).sum
        self._rank, self._threads, self._seconds = rank, max(cores // ranks, 1), seconds
        self._turn = threading.Lock()

    def sum(self, tensor: torch.Tensor) -> None:
        """`tensor` is contiguous, on the host, and of a dtype in `FORMATS`."""
        size, number, kernel = FORMATS[tensor.dtype]
        threads = min(self._threads, torch.get_num_threads())
        with self._turn:
            trouble = self._sum(
                tensor.data_ptr(), tensor.numel(), size, number, kernel, threads, self._seconds
            )
        if trouble is not None:
            raise RuntimeError(f"The all-reduce failed: {self._explain(tensor, *trouble)}.")

    def _explain(self, tensor: torch.Tensor, kind: str, rank: int) -> str:
        if kind == "differs":
            own = f"{tensor.numel()} elements of {tensor.dtype}"
            return f"rank {rank} did not pass {own}, as this one did"
        if rank == self._rank:
            return f"this rank waited {self._seconds:g} s for the others, or an earlier one failed"
        return f"rank {rank} has died or given up"
