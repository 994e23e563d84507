"""A benchmark's results, and the table that shows them."""

import statistics
from typing import NamedTuple


class BenchmarkError(RuntimeError):
    """There is nothing true to report."""


class Timings(NamedTuple):
    """Samples, in seconds."""

    in_a_loop: list[float]
    from_idle: list[float]


class Comparison(NamedTuple):
    """One piece of work, done by each contender."""

    work: str
    least_seconds: float | None  # To copy as many bytes as any implementation must read and write.
    timings: dict[str, Timings]  # opkiln's own interface comes first.


_ROW = "{:<32}{:<24}" + "{:>9}{:>9}{:>11}" * 2
HEADER = f"{'':56}{'in a loop':>29}{'from idle':>29}\n" + _ROW.format(
    "work", "contender", *["ms", "of copy", "vs opkiln"] * 2
)


def rows(comparison: Comparison) -> str:
    ours = next(iter(comparison.timings.values()))
    lines = []
    for contender, timings in comparison.timings.items():
        cells = []
        for samples, our_samples in zip(timings, ours, strict=True):
            seconds = statistics.median(samples)
            share = f"{comparison.least_seconds / seconds:.1%}" if comparison.least_seconds else "-"
            ratio = seconds / statistics.median(our_samples)
            cells += [f"{seconds * 1e3:.2f}", share, f"{ratio:.2f}x"]
        lines.append(_ROW.format(comparison.work, contender, *cells))
    return "\n".join(lines)
