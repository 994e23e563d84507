"""What every benchmark does: verify the contenders, then time them in interleaved rounds.

A contender is one implementation of the work. Those that are not opkiln's are called peers.
"""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from opkiln import _child
from opkiln.bench._results import BenchmarkError, Comparison, Timing, is_peer, milliseconds
from opkiln.diagnosis._privacy import anonymous

_ROUNDS = 3

# What a benchmark yields: rows for the table, and notes to print below it.
Outcomes = Iterator[Comparison | str]
T = TypeVar("T")


class Samples(NamedTuple):
    """The seconds that one contender took in one round. The fields are as in `Timing`."""

    in_a_loop: Sequence[float]
    from_idle: Sequence[float] = ()
    replayed: Sequence[float] = ()
    on_host: Sequence[float] = ()


def verify(
    work: str | None,
    contenders: Iterable[tuple[str, T]],
    is_right: Callable[[T], bool],
    fault: str = "gave a wrong result",
    *,
    peers_may_raise: bool = False,
) -> tuple[dict[str, T], list[str]]:
    """Returns the contenders that are right, and a note on each peer that is left out.

    Args:
        work: Starts each note.
        contenders: Names and contenders. Each pair is taken just before it is checked.
        is_right: Runs one contender and checks its result.
        fault: What a note says of a wrong one.
        peers_may_raise: Whether a peer that raises is left out too, or ends the run.

    Raises:
        BenchmarkError: One of opkiln's own contenders is wrong.
    """
    verified, notes = {}, []
    for name, contender in contenders:
        try:
            objection = None if is_right(contender) else fault
        except Exception as error:
            is_out_of_memory = isinstance(error, torch.cuda.OutOfMemoryError)
            if is_out_of_memory or not (peers_may_raise and is_peer(name)):
                raise
            objection = f"failed ({anonymous(_child.describe(error))})"
        subject = f"{work}: {name}" if work else name
        if objection is None:
            verified[name] = contender
        elif is_peer(name):
            notes.append(f"{subject} {objection}, and is left out.")
        else:
            raise BenchmarkError(f"{subject} {objection}, so its time would mean nothing.")
    return verified, notes


def _timing(name: str, rounds: Sequence[Samples]) -> Timing:
    pooled = ([each for part in field for each in part] for field in zip(*rounds, strict=True))
    in_a_loop, *others = (milliseconds(statistics.median(s)) if s else None for s in pooled)
    assert in_a_loop is not None
    return Timing(name, in_a_loop, *others)


def compare(
    work: str,
    contenders: Mapping[str, T],
    sample: Callable[[T], Samples],
    *,
    on_gpu: Callable[[T, float], float | None] = lambda contender, on_host: None,
    limit: float | None = None,
    rounds: int = _ROUNDS,
    alternates: bool = False,
) -> Comparison:
    """Returns each contender's medians over all the rounds.

    The contenders take turns, because a shared machine changes speed from second to second.

    Args:
        work: The name of the table's rows.
        contenders: By name, with opkiln's own interface first.
        sample: Times one contender for one round.
        on_gpu: Takes a contender and its seconds on the host to its seconds on the GPU. It runs
            once, after the rounds, because the GPU's speed is steady.
        limit: The milliseconds that the hardware needs for the work, if that is known.
        rounds: How many turns each contender has.
        alternates: Whether every second round runs backwards, starting with the first, so that no
            contender always follows the same one.
    """
    samples: dict[str, list[Samples]] = {name: [] for name in contenders}
    names = list(contenders)
    for number in range(rounds):
        for name in names[::-1] if alternates and number % 2 == 0 else names:
            samples[name].append(sample(contenders[name]))
    timings = [_timing(name, each) for name, each in samples.items()]
    for timing in timings:
        on_host = timing.on_host or timing.in_a_loop
        if seconds := on_gpu(contenders[timing.contender], on_host / 1e3):
            timing.on_gpu = milliseconds(seconds)
    return Comparison(work, limit, timings)
