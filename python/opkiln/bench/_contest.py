"""Times functions of tensors against each other, once each has shown that it is right."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from opkiln import _child
from opkiln.bench._results import BenchmarkError, Comparison, Timing, is_peer, milliseconds
from opkiln.bench._settings import Settings
from opkiln.bench._workloads import Shape
from opkiln.diagnosis._privacy import anonymous

_ROUNDS = 3
_MAX_INPUT_SETS = 64

Results = Iterator[Comparison | str]


class Entry(NamedTuple):
    """Only `call` is timed, or else `timed`."""

    call: Callable[..., Any]
    prepare: Callable[..., Sequence[Any]] = lambda *inputs: inputs  # Gives the call's arguments.
    finish: Callable[[Any], Any] = lambda result: result  # Gives the tensors to check.
    formula: Callable[..., Any] | None = None  # If it computes something else, to compare with.
    timed: Callable[..., Any] | None = None  # The same with dropout, which cannot be checked.


class Contest(NamedTuple):
    name: str
    inputs: Callable[[Shape], Sequence[Shape]]  # Their shapes, from that of the workload.
    formula: Callable[..., Any]  # It is given float64.
    bytes_per_element: Callable[[int], float] | None  # The least, from the dtype's size.
    entries: dict[str, Entry]  # opkiln's own interface comes first.
    tolerance: float = 0.0  # Of the error's norm over the result's, beyond the dtype's rounding.
    is_short: bool = True  # If so, the host may be slower than the GPU, and a graph is timed too.
    notes_memory: bool = False


def compiled(function: Callable[..., Any], **options: Any) -> Entry:
    """Compiles it anew for each workload, as it would be for one model."""
    current = torch.compile(function, dynamic=False, **options)
    shapes: list[torch.Size] = []

    def prepare(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        if inputs[0].shape not in shapes:
            shapes[:] = [inputs[0].shape]
            torch.compiler.reset()
        return inputs

    return Entry(current, prepare)


def _as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def _is_right(contest: Contest, entry: Entry, inputs: Sequence[torch.Tensor]) -> bool:
    expected = (entry.formula or contest.formula)(*(each.double() for each in inputs))
    results = _as_tuple(entry.finish(entry.call(*entry.prepare(*inputs))))
    tolerance = contest.tolerance + 4 * torch.finfo(inputs[0].dtype).eps + 1e-5
    return all(
        (actual.reshape(wanted.shape) - wanted).norm() <= tolerance * wanted.norm()
        for actual, wanted in zip(results, _as_tuple(expected), strict=True)
    )


def judge(work: str, name: str, is_right: Callable[[], bool]) -> str | None:
    """Returns a note if a peer must be left out. If it is opkiln that is wrong, this raises."""
    try:
        objection = None if is_right() else "gave a wrong result"
    except Exception as error:
        if not is_peer(name) or isinstance(error, torch.cuda.OutOfMemoryError):
            raise
        objection = f"failed ({anonymous(_child.describe(error))})"
    if objection and not is_peer(name):
        raise BenchmarkError(f"{work}: {name} {objection}, so its time would mean nothing.")
    return objection and f"{work}: {name} {objection}, and is left out."


def _entrants(
    contest: Contest, work: str, new_inputs: Callable[[], Sequence[torch.Tensor]]
) -> tuple[dict[str, Entry], list[str]]:
    """Returns those that are right, and a note on each peer that is not.

    Each gets its own inputs. Otherwise one that writes nothing could be handed the memory in which
    the one before has left the right result.
    """
    entrants, notes = {}, []
    for name, entry in contest.entries.items():
        if note := judge(work, name, functools.partial(_is_right, contest, entry, new_inputs())):
            notes.append(note)
        else:
            entrants[name] = entry
    return entrants, notes


def _in_rotation(entry: Entry, input_sets: Sequence[Sequence[torch.Tensor]]) -> Callable[[], Any]:
    arguments = itertools.cycle([entry.prepare(*each) for each in input_sets])
    call = entry.timed or entry.call
    return lambda: call(*next(arguments))


def run(settings: Settings, contest: Contest, shape: Shape, dtype: torch.dtype) -> Results:
    """Yields a note for each peer that is left out, and the comparison."""
    work = f"{contest.name} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
    settings.show_progress(work)
    gpu, size = settings.gpu, torch.Size(shape).numel()
    least_bytes = contest.bytes_per_element and contest.bytes_per_element(dtype.itemsize) * size
    # The inputs take turns, or the cache would be measured. The smallest are 4 bits an element.
    sets = min(int(8 * gpu.cache_bytes() / size) + 1, _MAX_INPUT_SETS) if least_bytes else 1
    torch.manual_seed(0)

    def new_inputs() -> Sequence[torch.Tensor]:
        return [torch.randn(each, dtype=dtype, device=gpu.device) for each in contest.inputs(shape)]

    entrants, notes = _entrants(contest, work, new_inputs)
    yield from notes

    input_sets = [new_inputs() for _ in range(sets)]
    calls = {name: _in_rotation(entry, input_sets) for name, entry in entrants.items()}
    samples: dict[str, tuple[list[float], ...]] = {name: ([], [], []) for name in calls}
    for _, (name, call) in itertools.product(range(_ROUNDS), calls.items()):
        eager, host, replayed = samples[name]
        if not contest.is_short:
            eager += gpu.seconds_in_a_loop(call)
            continue
        for on_gpu, on_host in gpu.seconds_of_short_calls(call):
            eager.append(on_gpu)
            host.append(on_host)
        replayed += gpu.seconds_replayed(call, sets)
    timings = []
    for name, columns in samples.items():
        eager_ms, *others = (milliseconds(statistics.median(each)) for each in columns if each)
        timings.append(Timing(name, eager_ms, None, *reversed(others)))
    limit = milliseconds(least_bytes / gpu.copy_bandwidth()) if least_bytes else None
    yield Comparison(work, limit, timings)
    if contest.notes_memory:
        peaks = (f"{name} {gpu.peak_bytes(call) / 2**20:,.0f}" for name, call in calls.items())
        yield f"{work}, MiB beyond the inputs: {', '.join(peaks)}."


def _gradients(function: Callable[..., Any], *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
    """The last input is the output's gradient."""
    leaves = [each.detach().requires_grad_() for each in inputs[:-1]]
    return torch.autograd.grad(function(*leaves), leaves, inputs[-1])


def with_backward(forward: Contest, bytes_per_element: Callable[[int], float] | None) -> Contest:
    """The output must have the first input's shape."""

    def both_ways(entry: Entry) -> Entry:
        formula = entry.formula and functools.partial(_gradients, entry.formula)
        return entry._replace(call=functools.partial(_gradients, entry.call), formula=formula)

    return forward._replace(
        name=f"{forward.name}+backward",
        inputs=lambda shape: [*forward.inputs(shape), forward.inputs(shape)[0]],
        formula=functools.partial(_gradients, forward.formula),
        bytes_per_element=bytes_per_element,
        entries={name: both_ways(entry) for name, entry in forward.entries.items()},
    )


def first_chosen(settings: Settings, *dtypes: str) -> list[torch.dtype]:
    """Returns that one of `dtypes`, or none."""
    return [getattr(torch, each) for each in dtypes if each in settings.dtypes][:1]


def on_each_matrix(settings: Settings, contest: Contest, *dtypes: str) -> Results:
    """Runs it in the first of `dtypes` that has been chosen."""
    for dtype, shape in itertools.product(first_chosen(settings, *dtypes), settings.matrices):
        yield from run(settings, contest, shape, dtype)
