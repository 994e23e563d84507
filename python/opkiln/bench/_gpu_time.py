"""Two ways to find how long the GPU works on a call, however slowly the host queues that work."""

import functools
import os
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from opkiln import _requirements

_TRIES = 3
_CALIBRATION_CYCLES = 10**7
# Before this release of CUDA, detaching the profiler can crash a process that uses graphs.
_DETACHES_FROM = (12, 6)
_SECONDS_TO_DETACH = 0.3


def _events() -> tuple[Any, Any]:
    return torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)


@functools.cache
def _cycles_in_a_second() -> float:
    start, end = _events()
    torch.cuda._sleep(_CALIBRATION_CYCLES)  # The first call loads the kernel.
    start.record()
    torch.cuda._sleep(_CALIBRATION_CYCLES)
    end.record()
    end.synchronize()
    return float(_CALIBRATION_CYCLES / start.elapsed_time(end) * 1e3)


def with_head_start(work: Callable[[], object], on_host: float) -> float | None:
    """Holds the GPU in a loop while the host queues the call, which then runs without a pause.

    `on_host` is the seconds that the host usually needs. The result is None if the host never
    finishes first, as when the call waits for the GPU or has more launches than the queue holds.
    """
    cycles = int((2 * on_host + 1e-3) * _cycles_in_a_second())
    samples = []
    for _ in range(_TRIES):
        start, end = _events()
        torch.cuda._sleep(cycles)
        start.record()
        work()
        end.record()
        is_ahead = not start.query()
        end.synchronize()
        if is_ahead:
            samples.append(start.elapsed_time(end) / 1e3)
    return statistics.median(samples) if samples else None


def profiler_detaches() -> bool:
    """If it does not, launches stay slower for the rest of the process."""
    return _requirements.release(torch.version.cuda or "") >= _DETACHES_FROM


def _let_profiler_detach() -> None:
    """Another thread arms the detaching, which then happens within a later call to the runtime."""
    deadline = time.monotonic() + _SECONDS_TO_DETACH
    while time.monotonic() < deadline:
        time.sleep(_SECONDS_TO_DETACH / 20)
        torch.cuda.synchronize()


def profiled(work: Callable[[], object]) -> float | None:
    """Returns the seconds in which a kernel or a copy ran, or None if the profiler saw none."""
    if profiler_detaches():
        # Left attached, CUPTI adds a third to the host's time for each later launch.
        os.environ["TEARDOWN_CUPTI"] = "1"
    torch.cuda.synchronize()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.profiler")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            work()
            torch.cuda.synchronize()
    _let_profiler_detach()
    # `profile.events()` would build a tree, which takes many seconds for one generation.
    results: Any = profile.profiler
    spans = sorted(
        (event.start_ns(), event.start_ns() + event.duration_ns())
        for event in results.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
    )
    busy = reached = 0
    for start, end in spans:  # Streams may overlap.
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy / 1e9 or None
