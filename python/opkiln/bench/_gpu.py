"""Clocks and counters of the GPU under test. Only a real one is worth timing."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opkiln.bench import _gpu_time
from opkiln.bench._results import BenchmarkError

# A short call is timed in runs of this many, because recording an event costs about a launch.
SHORT_CALLS = 10
_WARM_UPS = 2


def is_present() -> bool:
    return torch.cuda.is_available()


@contextlib.contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # For the host's memory, torch has no exception of its own.
        if isinstance(error, torch.cuda.OutOfMemoryError) or "allocate memory" in str(error):
            raise BenchmarkError(
                "The memory is full. Choose less with --ops, --workloads or --shapes."
            ) from error
        raise


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Gpu:
    def __init__(self, repeats: int) -> None:
        if not is_present():
            raise BenchmarkError(
                f"torch {torch.__version__} sees no GPU. `opkiln report` says why."
            )
        self.device = torch.device("cuda")
        self.notes: list[str] = []
        self._repeats = repeats
        self._bandwidth = 0.0

    @property
    def description(self) -> str:
        gigabytes = self.copy_bandwidth() / 1e9
        return f"{torch.cuda.get_device_name()}, which copies at {gigabytes:,.0f} GB/s"

    def seconds_to_finish(self) -> float:
        """Waits until the GPU is idle, and returns how long that took."""
        return _seconds(torch.cuda.synchronize)

    def _from_idle(self, work: Callable[[], object]) -> tuple[float, float]:
        torch.cuda.synchronize()
        on_host = _seconds(work)
        return on_host + self.seconds_to_finish(), on_host

    def seconds_once(self, work: Callable[[], object]) -> float:
        return self._from_idle(work)[0]

    def seconds_from_idle(self, work: Callable[[], object]) -> list[tuple[float, float]]:
        """Returns pairs of a call's time from an idle GPU to an idle GPU, and the host's part."""
        return [self._from_idle(work) for _ in range(self._repeats)]

    def seconds_in_a_loop(self, work: Callable[[], object]) -> list[float]:
        """One call follows another, so each takes as long as the slower of host and GPU."""
        return [in_a_loop for in_a_loop, _ in self.seconds_of_calls(work)]

    def seconds_of_calls(self, work: Callable[[], object]) -> list[tuple[float, float]]:
        """Returns pairs of a call's time in a loop, and the host's part of that time."""
        ends: list[Any] = [
            torch.cuda.Event(enable_timing=True) for _ in range(_WARM_UPS + self._repeats)
        ]
        on_host = []
        for index, end in enumerate(ends):
            # One queued call keeps the GPU busy. With many, the queue would fill, and the wait for
            # room in it would count as the host's time.
            if index >= 2:
                ends[index - 2].synchronize()
            on_host.append(_seconds(work))
            end.record()
        torch.cuda.synchronize()
        in_a_loop = [a.elapsed_time(b) / 1e3 for a, b in itertools.pairwise(ends)]
        return list(zip(in_a_loop[-self._repeats :], on_host[-self._repeats :], strict=True))

    def seconds_replayed(self, work: Callable[[], object], period: int) -> list[float]:
        """Times a call in a replayed graph, which leaves out the host.

        `work` goes through `period` sets of inputs, and the graph holds whole cycles of them.
        """
        calls = period * -(-SHORT_CALLS // period)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capturing_stream):
            graph.capture_begin()
            for _ in range(calls):
                work()
            graph.capture_end()
        samples = [seconds / calls for seconds in self.seconds_in_a_loop(graph.replay)]
        del graph
        torch.cuda.empty_cache()  # A graph's memory is of no use to any other.
        return samples

    def seconds_on_gpu(self, work: Callable[[], object], on_host: float) -> float | None:
        """Returns the GPU's time for a call that takes the host about `on_host` seconds."""
        return _gpu_time.with_head_start(work, on_host) or self.seconds_profiled(work)

    def seconds_profiled(self, work: Callable[[], object]) -> float | None:
        """Returns the GPU's time for a call that waits for the GPU, or fills its queue."""
        if not self.notes and not _gpu_time.profiler_detaches():
            self.notes.append(
                "torch's profiler found some of the GPU's times. It stays attached under this "
                "build of torch, which may slow the host in later rows."
            )
        return _gpu_time.profiled(work)

    @functools.cached_property
    def _capturing_stream(self) -> Any:
        return torch.cuda.Stream()

    def cache_bytes(self) -> int:
        return getattr(torch.cuda.get_device_properties(self.device), "L2_cache_size", 0) or 2**26

    def copy_bandwidth(self) -> float:
        """Returns the bytes read and written in a second by copies far larger than any cache."""
        if not self._bandwidth:
            source = torch.randn(2**29, device=self.device)
            destination = torch.empty_like(source)
            seconds = statistics.median(self.seconds_in_a_loop(lambda: destination.copy_(source)))
            self._bandwidth = 2 * source.nbytes / seconds
        return self._bandwidth

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """Returns the most that `work` held at once, of torch's GPU memory."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        work()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
