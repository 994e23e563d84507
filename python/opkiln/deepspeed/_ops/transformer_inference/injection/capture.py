"""Captures graphs, in memory that all the graphs for one stream share."""

import collections
import contextlib
import dataclasses
import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opkiln._placement import Placement

_MOST_STREAMS = 4  # On one GPU. Each holds a workspace for GEMMs, of up to 32 MiB.
# Older releases keep a stream's workspace for good, and give it to every graph captured there.
_WORKSPACE_GOES_WITH_GRAPHS = torch.__version__ >= "2.12"
# tqdm and the compiler leave threads behind, which never touch the GPU.
_IDLE_MODULES = "tqdm._monitor", "torch._inductor.compile_worker."

_lock = threading.Lock()  # It guards `_pools`, and the state of torch's generators.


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


@contextlib.contextmanager
def _with_own_seed(generator: torch.Generator) -> Iterator[None]:
    """A graph that begins here shares nothing with the graphs and the random numbers of others.

    Each capture writes to seed tensors that all the graphs of a generator's state share. That fails
    if one of them made those in inference mode, and a failed capture leaves the state unusable.
    """
    with _lock:
        shared = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            yield
        finally:
            generator.graphsafe_set_state(shared)


@dataclasses.dataclass
class _Slot:
    """What a pool leaves to the next. A GPU has no more of these than it has had pools at once."""

    stream: Any = None  # The one on which graphs are captured.
    first: Any = None  # This graph is kept because torch frees a pool's memory with its last one.


_free_slots: dict[int, list[_Slot]] = collections.defaultdict(list)  # For each GPU.


def _give_back(ordinal: int, slot: _Slot) -> None:
    # A workspace that stays lies in the slot's memory, so the stream's next graphs must hold that.
    if _WORKSPACE_GOES_WITH_GRAPHS:
        slot.first = None
    _free_slots[ordinal].append(slot)


class Pool:
    """The memory of the graphs that are replayed on one stream, by any model.

    A graph's results may lie where another has its temporaries, so hold `lock` from a replay until
    whatever reads its results is queued.
    """

    def __init__(self, ordinal: int) -> None:
        self.lock = threading.Lock()
        self._slot = _free_slots[ordinal].pop() if _free_slots[ordinal] else _Slot()
        self._has_inherited = self._slot.first is not None
        weakref.finalize(self, _give_back, ordinal, self._slot)

    def capture(self, function: Callable[..., Any], *inputs: Tensor) -> tuple[Any, Any]:
        """Returns a graph of the call, and the results that each replay will overwrite."""
        from deepspeed.accelerator import get_accelerator

        accelerator, device, slot = get_accelerator(), inputs[0].device, self._slot
        if self._has_inherited:  # The last owner's replays may still be queued on another stream.
            accelerator.synchronize(device.index)
            self._has_inherited = False
        # This loads the kernels. It runs on the caller's stream, so that the other stream gets its
        # workspace from this pool: torch may drop any workspace, and the graphs would still use it.
        function(*inputs)
        # torch hands out the same few streams in turn, and those of high priority are seldom taken.
        slot.stream = slot.stream or accelerator.Stream(device, priority=-1)
        graph, memory = accelerator.create_graph(), slot.first and slot.first.pool()
        # torch's `graph` context would synchronize and collect garbage, twice for every layer.
        with accelerator.stream(slot.stream), _without_collection():
            with _with_own_seed(accelerator.default_generator(device.index)):
                # NCCL's threads go on calling the runtime, which a global capture would forbid.
                graph.capture_begin(memory, capture_error_mode="thread_local")
            try:
                results = function(*inputs)
            finally:
                graph.capture_end()
                slot.first = slot.first or graph
        return graph, results


# Whoever keeps a graph keeps its pool.
_pools: weakref.WeakValueDictionary[Placement, Pool] = weakref.WeakValueDictionary()


def pool_for(tensor: Tensor, place: Placement) -> Pool | None:
    """Returns None if no graph can be captured for this tensor's stream."""
    if tensor.is_cpu:  # It is on the mock device.
        return None
    with _lock:
        pool, streams = _pools.get(place), sum(each.ordinal == place.ordinal for each in _pools)
        if pool is None and streams < _MOST_STREAMS:
            pool = _pools[place] = Pool(place.ordinal)
        return pool


def _is_idle(thread: threading.Thread) -> bool:
    work = getattr(thread, "_target", None) or thread
    return str(getattr(work, "__module__", None)).startswith(_IDLE_MODULES)


def would_go_unnoticed() -> bool:
    """Whether a capture that nobody asked for is sure to work, and to disturb nothing.

    While one lasts, it is an error for any other thread to synchronize the GPU or to draw random
    numbers on it.
    """
    idle = {each.ident for each in threading.enumerate() if _is_idle(each)}
    # `threading` does not know the threads that `_thread` or native code has started.
    if sys._current_frames().keys() - idle - {threading.get_ident()}:
        return False
    # A graph's memory comes from torch's own caching allocator. Only newer releases can say if that
    # is off, and older ones turn it off only for this variable.
    is_caching = getattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)
    if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ or not is_caching():
        return False
    return torch._C._cuda_getAllocatorBackend() == "native"
