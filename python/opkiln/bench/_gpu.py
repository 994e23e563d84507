"""Clocks and counters of the GPU under test. Only a real one is worth timing."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opkiln.bench._results import BenchmarkError

_WARM_UPS = 3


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
