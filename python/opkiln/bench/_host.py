"""The clock of the CPU under test."""

import time
from collections.abc import Callable

import torch

from opkiln import _cpu
from opkiln.diagnosis import _system


class Host:
    """Within its `with` block, torch has this many threads, and all contenders follow torch."""

    device = torch.device("cpu")

    def __init__(self, threads: int, repeats: int) -> None:
        self._threads, self._previous = threads, torch.get_num_threads()
        self._repeats = max(repeats // 2, 1)  # A CPU step takes as long as many on a GPU.

    def __enter__(self) -> "Host":
        torch.set_num_threads(self._threads)
        return self

    def __exit__(self, *exception: object) -> None:
        torch.set_num_threads(self._previous)

    @property
    def description(self) -> str:
        return f"The CPU is {_system.processor()}, with {_cpu.BEST.instruction_set}."

    def seconds_in_a_loop(self, work: Callable[[], object]) -> list[float]:
        samples = []
        for _ in range(self._repeats):
            start = time.perf_counter()
            work()
            samples.append(time.perf_counter() - start)
        return samples

    def seconds_from_idle(self, work: Callable[[], object]) -> list[tuple[float, float]]:
        return []  # The CPU queues nothing, so this would equal the time in a loop.

    def copy_bandwidth(self) -> None:
        """Gives no limit, because on the CPU an update moves bytes faster than torch's copy."""
