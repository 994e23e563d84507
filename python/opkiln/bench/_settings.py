"""What the command line asks of the benchmarks."""

import dataclasses
import functools
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from opkiln.bench._gpu import Gpu
from opkiln.bench._workloads import Shape


@dataclasses.dataclass
class Settings:
    workloads: Mapping[str, Sequence[Shape]]
    cpu_workloads: Mapping[str, Sequence[Shape]]
    dtypes: Sequence[str]
    threads: Sequence[int]
    repeats: int
    matrices: Sequence[Shape] = ()
    own_elements: int | None = None  # The elements in all of `--shapes`, if it was given.
    folder: str | None = None  # Where the disk benchmarks write.
    # This maps an op's name to DeepSpeed's own build of it, or to the reason that there is none.
    deepspeed_builds: dict[str, Any] = dataclasses.field(default_factory=dict)
    stage: str = ""  # Which of the chosen benchmarks is running.
    _start: float = dataclasses.field(default_factory=time.monotonic)

    @functools.cached_property
    def gpu(self) -> Gpu:
        """The CPU's benchmarks never ask, and so run on a machine without one."""
        return Gpu(self.repeats)

    def show_progress(self, doing: str) -> None:
        print(f"[{self.stage}, {time.monotonic() - self._start:.0f} s] {doing}", file=sys.stderr)
