"""Asks Linux to back an optimizer's buffers with huge pages, as DeepSpeed's Reflow ops do.

A step streams through gigabytes, and so misses the TLB on every small page. Many systems give huge
pages only on request, and convert the existing pages in the background.
"""

import ctypes
import mmap

import torch

_HUGE_PAGE_BYTES = 2**21
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def request(tensor: torch.Tensor) -> None:
    """Asks for the tensor's whole storage. If Linux refuses, the step is only slower."""
    storage = tensor.untyped_storage()
    begin = storage.data_ptr() + -storage.data_ptr() % _HUGE_PAGE_BYTES
    size = (storage.data_ptr() + storage.nbytes() - begin) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
    if size > 0:
        _madvise(begin, size, mmap.MADV_HUGEPAGE)
