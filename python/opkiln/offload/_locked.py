"""Host memory that is never swapped out. One registry serves the whole process."""

import contextlib
import ctypes
import errno
import mmap
import operator
import os
import resource
import warnings

import torch

_HUGE_PAGE_BYTES = 2 << 20
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mlock.argtypes = _libc.munlock.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

_regions: dict[int, mmap.mmap] = {}  # By address.
_has_warned = False


def pages(size: int) -> mmap.mmap:
    """Returns zeros that start at a page. In huge pages, the drive gets fewer, longer pieces."""
    try:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"The system refuses {size} bytes of host memory.") from None
    if size >= _HUGE_PAGE_BYTES:
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    return region


def _warn_of_limit(code: int) -> None:
    global _has_warned
    if _has_warned:
        return
    _has_warned = True
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    is_limit = code in (errno.ENOMEM, errno.EPERM) and limit != resource.RLIM_INFINITY
    reason = f"the memlock limit is {limit // 1024} KiB" if is_limit else os.strerror(code)
    warnings.warn(
        f"opkiln could not lock its buffers in memory: {reason}. They work, but may be swapped "
        "out. Run `ulimit -l unlimited` first, or start the container with `--ulimit memlock=-1`.",
        stacklevel=1,
    )


def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns a flat tensor of zeros, whose memory stays until `free`."""
    if (count := operator.index(count)) < 0:
        raise ValueError(f"num_elem must be 0 or more, not {count}.")
    if count == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    region = pages(count * dtype.itemsize)
    tensor = torch.frombuffer(region, dtype=dtype)
    if _libc.mlock(tensor.data_ptr(), len(region)) != 0:
        _warn_of_limit(ctypes.get_errno())
    _regions[tensor.data_ptr()] = region
    return tensor


def free(address: int) -> bool:
    """Returns whether `allocate` had given it. Tensors that remain keep it as ordinary memory."""
    region = _regions.pop(address, None)
    if region is not None:
        _libc.munlock(address, len(region))
    return region is not None


def is_pinned(tensor: torch.Tensor) -> bool:
    """Whether it lies within memory from `allocate`, or from torch's pinning."""
    if not tensor.is_cpu or tensor.numel() == 0:
        return False
    if tensor.untyped_storage().data_ptr() in _regions or tensor.is_pinned():
        return True
    begin, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes  # As it came through NumPy.
    return any(at <= begin and end <= at + len(region) for at, region in _regions.copy().items())
