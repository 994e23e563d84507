"""Captures graphs, in memory that all the graphs for one stream share."""

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opkiln._placement import Placement

_MOST_STREAMS = 4  # On one GPU. Each holds a workspace for GEMMs, of up to 32 MiB.


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector might free some other graph, and that would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Pool:
    """The memory of the graphs that are replayed on one stream, by any model.

    A graph's results may lie where another has its temporaries, so hold `lock` from a replay until
    whatever reads its results is queued.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._stream: Any = None  # The one on which they are captured.
        self._first: Any = None  # This is kept because torch frees a pool with its last graph.

    def capture(self, function: Callable[..., Any], *inputs: Tensor) -> tuple[Any, Any]:
        """Returns a graph of the call, and the results that each replay will overwrite."""
        from deepspeed.accelerator import get_accelerator

        accelerator = get_accelerator()
        # This loads the kernels. It runs on the caller's stream, so that the other stream gets its
        # workspace from this pool: torch may drop any workspace, and the graphs would still use it.
        function(*inputs)
        # torch hands out the same few streams in turn, and those of high priority are seldom taken.
        self._stream = self._stream or accelerator.Stream(inputs[0].device, priority=-1)
        graph, memory = accelerator.create_graph(), self._first and self._first.pool()
        # torch's `graph` context would synchronize and collect garbage, twice for every layer.
        with accelerator.stream(self._stream), _without_collection():
            # NCCL's threads go on calling the runtime, which a global capture would forbid.
            graph.capture_begin(memory, capture_error_mode="thread_local")
            try:
                results = function(*inputs)
            finally:
                graph.capture_end()
                self._first = self._first or graph
        return graph, results


_pools: dict[Placement, Pool] = {}


def pool_for(tensor: Tensor, place: Placement) -> Pool | None:
    """Returns None if no graph can be captured for this tensor's stream."""
    if tensor.is_cpu:  # It is on the mock device.
        return None
    streams = [each for each in list(_pools) if each.ordinal == place.ordinal]
    is_full = len(streams) >= _MOST_STREAMS
    return _pools.get(place) if is_full else _pools.setdefault(place, Pool())


def would_go_unnoticed() -> bool:
    """Whether a capture that nobody asked for is sure to work, and to disturb nothing.

    While one lasts, it is an error for any other thread to synchronize the GPU or to draw random
    numbers on it. tqdm leaves a thread behind, which does neither.
    """
    others = set(threading.enumerate()) - {threading.current_thread()}
    if any(type(each).__module__ != "tqdm._monitor" for each in others):
        return False
    # A graph's memory comes from torch's own caching allocator. Only newer releases can say if that
    # is off, and older ones turn it off only for this variable.
    is_caching = getattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)
    if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ or not is_caching():
        return False
    return torch._C._cuda_getAllocatorBackend() == "native"
