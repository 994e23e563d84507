"""A benchmark's results, and their JSON, from which the table and the chart are both made."""

import dataclasses
import json
from typing import Any

FORMAT = 1


class BenchmarkError(RuntimeError):
    """There is nothing true to report."""


def is_peer(contender: str) -> bool:
    return "opkiln" not in contender


def milliseconds(seconds: float) -> float:
    return float(f"{seconds * 1e3:.5g}")


@dataclasses.dataclass
class Timing:
    """Medians, in milliseconds."""

    contender: str
    in_a_loop: float
    from_idle: float | None  # Starting and ending with an idle GPU. None if not measured.
    replayed: float | None = None  # In a replayed graph. Only short calls have it.
    on_host: float | None = None
    on_gpu: float | None = None

    @property
    def is_short(self) -> bool:
        """Whether it is shown in microseconds. A short call on the CPU has only the host's time."""
        return bool(self.replayed or (self.on_host and not (self.on_gpu or self.from_idle)))


@dataclasses.dataclass
class Comparison:
    """One piece of work, done by each contender."""

    work: str
    limit: float | None  # Milliseconds to copy as many bytes as any implementation must move.
    timings: list[Timing]  # opkiln's own interface comes first.
    # What torch charges for a call that does nothing. It is no contender, and so is kept apart.
    floor: Timing | None = None

    @property
    def best_peer(self) -> Timing | None:
        peers = [timing for timing in self.timings if is_peer(timing.contender)]
        return min(peers, key=lambda timing: timing.in_a_loop, default=None)


@dataclasses.dataclass
class Results:
    command: str
    machine: list[str]
    comparisons: list[Comparison] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT} | dataclasses.asdict(self), indent=1)


def _time(value: Any, *, optional: bool = False) -> Any:
    is_time = isinstance(value, int | float) and 1e-9 < value < 1e12
    if not is_time and not (optional and value is None):
        raise ValueError(f"{value!r} is no time")
    return value


def _timing(saved: dict[str, Any]) -> Timing:
    return Timing(
        str(saved["contender"]),
        _time(saved["in_a_loop"]),
        _time(saved["from_idle"], optional=True),
        *(_time(saved.get(key), optional=True) for key in ("replayed", "on_host", "on_gpu")),
    )


def _comparison(saved: dict[str, Any]) -> Comparison:
    timings = [*map(_timing, saved["timings"])]
    if not timings:
        raise ValueError(f"{saved['work']} has no timings")
    floor = None if saved.get("floor") is None else _timing(saved["floor"])
    return Comparison(str(saved["work"]), _time(saved["limit"], optional=True), timings, floor)


def from_json(name: str, content: bytes) -> Results:
    try:
        saved = json.loads(content)
        if saved["format"] != FORMAT:
            raise ValueError(f"its format is {saved['format']!r}, and this opkiln reads {FORMAT}")
        return Results(
            str(saved["command"]),
            [*map(str, saved["machine"])],
            [*map(_comparison, saved["comparisons"])],
            [*map(str, saved["notes"])],
        )
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise BenchmarkError(
            f"{name} is not the output of `opkiln bench --json`: {reason}"
        ) from None
