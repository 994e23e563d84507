"""What the command line asks of the benchmarks."""

import dataclasses
import functools
from collections.abc import Sequence

from opkiln.bench._gpu import Gpu


@dataclasses.dataclass
class Settings:
    workloads: Sequence[str]
    dtypes: Sequence[str]
    threads: Sequence[int]
    repeats: int

    @functools.cached_property
    def gpu(self) -> Gpu:
        """The CPU's benchmarks never ask, and so run on a machine without one."""
        return Gpu(self.repeats)
