"""Clocks and counters of the GPU under test. Only a real one is worth timing."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opkiln.bench._results import BenchmarkError

_WARM_UPS = 3
_CALLS_IN_SAMPLE = 10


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


class Gpu:
    def __init__(self, repeats: int) -> None:
        if not is_present():
            raise BenchmarkError(
                f"torch {torch.__version__} sees no GPU. `opkiln report` says why."
            )
        self.device = torch.device("cuda")
        self._repeats = repeats
        self._bandwidth = 0.0

    @property
    def description(self) -> str:
        gigabytes = self.copy_bandwidth() / 1e9
        return f"{torch.cuda.get_device_name()}, which copies at {gigabytes:,.0f} GB/s"

    def seconds_once(self, work: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def seconds_from_idle(self, work: Callable[[], object]) -> list[float]:
        """Each call starts and ends with an idle GPU, so the host's time adds to the GPU's."""
        return [self.seconds_once(work) for _ in range(_WARM_UPS + self._repeats)][_WARM_UPS:]

    def seconds_in_a_loop(self, work: Callable[[], object]) -> list[float]:
        """One call follows another, so each takes as long as the slower of host and GPU."""
        ends: list[Any] = [
            torch.cuda.Event(enable_timing=True) for _ in range(_WARM_UPS + self._repeats + 1)
        ]
        for end in ends:
            work()
            end.record()
        torch.cuda.synchronize()
        return [a.elapsed_time(b) / 1e3 for a, b in itertools.pairwise(ends[_WARM_UPS:])]

    def seconds_of_short_calls(self, work: Callable[[], object]) -> list[tuple[float, float]]:
        """Returns pairs of a call's time in a loop and the host's part of that time.

        Each is the mean of several calls, because recording an event costs about a launch.
        """
        on_host = []

        def several() -> None:
            start = time.perf_counter()
            for _ in range(_CALLS_IN_SAMPLE):
                work()
            on_host.append(time.perf_counter() - start)

        in_a_loop = self.seconds_in_a_loop(several)
        pairs = zip(in_a_loop, on_host[-len(in_a_loop) :], strict=True)
        return [(a / _CALLS_IN_SAMPLE, b / _CALLS_IN_SAMPLE) for a, b in pairs]

    def seconds_replayed(self, work: Callable[[], object], period: int) -> list[float]:
        """Times a call in a replayed graph, which leaves out the host.

        `work` goes through `period` sets of inputs, and the graph holds whole cycles of them.
        """
        calls = period * -(-_CALLS_IN_SAMPLE // period)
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
