"""Finds the memory of the tensors that are alive, which is all that a kernel may touch.

Every tensor whose address goes to a kernel has a Python object, and the garbage collector lists
those. That covers memory which torch did not allocate, such as NumPy's or a mapped checkpoint's.
"""

import bisect
import gc
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

# The storages that have been met, by the addresses that they had then.
_starts: list[int] = []
_storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
_lock = threading.Lock()


def _tensors_among(objects: list[Any]) -> list[torch.Tensor]:
    """Empties the list, as it may hold a tuple that is being built and must have one owner."""
    # `isinstance` would wake lazy proxies.
    are_tensors = map(torch.Tensor.__subclasscheck__, map(type, objects))
    tensors = list(itertools.compress(objects, are_tensors))
    objects.clear()
    return tensors


def _tensors_by_age() -> Iterator[list[torch.Tensor]]:
    """Most searches are for an output that was allocated just now."""
    youngest = _tensors_among(gc.get_objects(0))
    gc.collect(0)  # That ages them, so the next search does not list them again.
    yield youngest
    for generation in (1, 2):
        yield _tensors_among(gc.get_objects(generation))
    if gc.get_freeze_count():  # The collector does not list frozen objects.
        gc.unfreeze()
        frozen = _tensors_among(gc.get_objects())
        gc.freeze()
        yield frozen


def _note(tensors: list[torch.Tensor]) -> Iterator[torch.UntypedStorage]:
    for each in tensors:
        try:
            storage = torch.Tensor.untyped_storage(each)
            start = storage.data_ptr() if storage.device.type == "cpu" else 0
        except RuntimeError:  # It is sparse, or a wrapper with no memory of its own.
            continue
        if start:
            if start not in _storages:
                bisect.insort(_starts, start)
            _storages[start] = weakref.ref(storage)
            yield storage


def _search() -> Iterator[torch.UntypedStorage]:
    for tensors in _tensors_by_age():
        with torch._C.DisableTorchFunction():
            storages = [*_note(tensors)]
        yield from reversed(storages)


def _candidates(address: int) -> Iterator[torch.UntypedStorage]:
    while index := bisect.bisect(_starts, address):
        start = _starts[index - 1]
        if (storage := _storages[start]()) is not None and storage.data_ptr() == start:
            yield storage
            break
        del _starts[index - 1], _storages[start]
    yield from _search()


def of_tensor_at(address: int, size: int) -> tuple[int, int] | None:
    """Returns the address and the size of a storage that holds these bytes, if there is one."""
    with _lock:
        for storage in _candidates(address):
            if 0 <= address - storage.data_ptr() <= storage.nbytes() - size:
                return storage.data_ptr(), storage.nbytes()
    return None
