"""Describes a benchmark of functions of tensors, and runs it on the harness."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opkiln.bench import _harness
from opkiln.bench._gpu import SHORT_CALLS, Gpu
from opkiln.bench._harness import Outcomes, Samples
from opkiln.bench._results import Comparison, milliseconds
from opkiln.bench._settings import Settings
from opkiln.bench._workloads import Shape

_MAX_INPUT_SETS = 64
_FLOOR = "empty Function"


class Contender(NamedTuple):
    """One implementation of an op. `prepare` and `finish` run outside the timing."""

    call: Callable[..., Any]
    # Takes the benchmark's inputs to the arguments of `call`.
    prepare: Callable[..., Sequence[Any]] = lambda *inputs: inputs
    # Takes the result of `call` to the tensors that are verified.
    finish: Callable[[Any], Any] = lambda result: result
    # Replaces the benchmark's formula, for a contender that computes something else.
    formula: Callable[..., Any] | None = None
    # Is timed in place of `call`, for an op with dropout, whose result cannot be verified.
    timed: Callable[..., Any] | None = None


class OpBenchmark(NamedTuple):
    name: str
    # Takes the workload's shape to the shapes of the inputs.
    inputs: Callable[[Shape], Sequence[Shape]]
    # Computes the expected result from the inputs in float64.
    formula: Callable[..., Any]
    # Takes the dtype's size to the fewest bytes moved for each element of the workload. It is None
    # for work that memory bandwidth does not limit.
    bytes_per_element: Callable[[int], float] | None
    # opkiln's own interface comes first.
    contenders: dict[str, Contender]
    # The error's norm over the result's that is allowed, beyond the dtype's rounding.
    tolerance: float = 0.0
    # In a short call the host may be slower than the GPU, so a replayed graph is timed too.
    is_short: bool = True
    # Whether a note gives each contender's peak memory.
    notes_memory: bool = False
    # Is timed as the contenders are, but computes nothing, and so is neither verified nor a peer.
    floor: Callable[..., Any] | None = None
    # Takes one set of inputs to the many that take turns, for work whose shapes keep changing.
    variations: Callable[[Sequence[torch.Tensor]], Sequence[Sequence[torch.Tensor]]] | None = None


def compiled(function: Callable[..., Any], **options: Any) -> Contender:
    """Returns `function` under torch.compile, compiled anew for each shape as for one model."""
    current = torch.compile(function, dynamic=False, **options)
    shapes: list[torch.Size] = []

    def prepare(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        if inputs[0].shape not in shapes:
            shapes[:] = [inputs[0].shape]
            torch.compiler.reset()
        return inputs

    return Contender(current, prepare)


def _as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def _is_right(benchmark: OpBenchmark, contender: Contender, inputs: Sequence[torch.Tensor]) -> bool:
    expected = (contender.formula or benchmark.formula)(*(each.double() for each in inputs))
    results = _as_tuple(contender.finish(contender.call(*contender.prepare(*inputs))))
    tolerance = benchmark.tolerance + 4 * torch.finfo(inputs[0].dtype).eps + 1e-5
    return all(
        (actual.reshape(wanted.shape) - wanted).norm() <= tolerance * wanted.norm()
        for actual, wanted in zip(results, _as_tuple(expected), strict=True)
    )


def _in_rotation(
    contender: Contender, input_sets: Sequence[Sequence[torch.Tensor]]
) -> Callable[[], Any]:
    arguments = itertools.cycle([contender.prepare(*each) for each in input_sets])
    call = contender.timed or contender.call
    return lambda: call(*next(arguments))


def _repeated(call: Callable[[], Any], count: int) -> Callable[[], None]:
    def work() -> None:
        for _ in range(count):
            call()

    return work


def _compare(
    gpu: Gpu, work: str, calls: dict[str, Callable[[], Any]], is_short: bool, period: int
) -> Comparison:
    """`period` is the number of calls after which the same inputs come again."""
    count, floor = SHORT_CALLS if is_short else 1, calls.get(_FLOOR)

    def sample(call: Callable[[], Any]) -> Samples:
        pairs = gpu.seconds_of_calls(_repeated(call, count))
        return Samples(
            [in_a_loop / count for in_a_loop, _ in pairs],
            on_host=[on_host / count for _, on_host in pairs],
            replayed=gpu.seconds_replayed(call, period) if is_short and call is not floor else (),
        )

    def on_gpu(call: Callable[[], Any], on_host: float) -> float | None:
        if call is floor:
            return None
        seconds = gpu.seconds_on_gpu(_repeated(call, count), on_host * count)
        return seconds and seconds / count

    comparison = _harness.compare(work, calls, sample, on_gpu=on_gpu)
    comparison.floor = comparison.timings.pop() if floor else None
    return comparison


def run(settings: Settings, benchmark: OpBenchmark, shape: Shape, dtype: torch.dtype) -> Outcomes:
    """Yields a note for each peer that is left out, and the comparison."""
    work = f"{benchmark.name} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
    settings.show_progress(work)
    gpu, size = settings.gpu, torch.Size(shape).numel()
    least_bytes = benchmark.bytes_per_element and benchmark.bytes_per_element(dtype.itemsize) * size
    # Several sets of inputs take turns, so that memory is measured and not the cache. At 4 bits an
    # element, the least that any op reads, the sets are four times the cache's size.
    sets = min(int(8 * gpu.cache_bytes() / size) + 1, _MAX_INPUT_SETS) if least_bytes else 1
    torch.manual_seed(0)

    def new_inputs() -> Sequence[torch.Tensor]:
        return [
            torch.randn(each, dtype=dtype, device=gpu.device) for each in benchmark.inputs(shape)
        ]

    # Each contender is verified on inputs of its own. Otherwise one that writes nothing could be
    # handed the memory in which the one before has left the right result.
    verified, notes = _harness.verify(
        work,
        benchmark.contenders.items(),
        lambda contender: _is_right(benchmark, contender, new_inputs()),
        peers_may_raise=True,
    )
    yield from notes

    input_sets = [new_inputs() for _ in range(sets)]
    if benchmark.variations:
        input_sets = list(benchmark.variations(input_sets[0]))
    if benchmark.floor:
        verified[_FLOOR] = Contender(benchmark.floor)
    calls = {name: _in_rotation(contender, input_sets) for name, contender in verified.items()}
    comparison = _compare(gpu, work, calls, benchmark.is_short, len(input_sets))
    comparison.limit = milliseconds(least_bytes / gpu.copy_bandwidth()) if least_bytes else None
    yield comparison
    if benchmark.notes_memory:
        peaks = (f"{name} {gpu.peak_bytes(call) / 2**20:,.0f}" for name, call in calls.items())
        yield f"{work}, MiB beyond the inputs: {', '.join(peaks)}."


def _gradients(function: Callable[..., Any], *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
    """The last input is the output's gradient."""
    leaves = [each.detach().requires_grad_() for each in inputs[:-1]]
    return torch.autograd.grad(function(*leaves), leaves, inputs[-1])


def with_backward(
    forward: OpBenchmark, bytes_per_element: Callable[[int], float] | None
) -> OpBenchmark:
    """Returns the benchmark of both passes. The op's output must have its first input's shape."""

    def both_ways(contender: Contender) -> Contender:
        formula = contender.formula and functools.partial(_gradients, contender.formula)
        return contender._replace(
            call=functools.partial(_gradients, contender.call), formula=formula
        )

    return forward._replace(
        name=f"{forward.name}+backward",
        inputs=lambda shape: [*forward.inputs(shape), forward.inputs(shape)[0]],
        formula=functools.partial(_gradients, forward.formula),
        bytes_per_element=bytes_per_element,
        contenders={name: both_ways(contender) for name, contender in forward.contenders.items()},
    )


class _Empty(torch.autograd.Function):
    """Launches and allocates nothing: its inputs stand in for its output and their gradients."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.inputs = inputs
        return inputs[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return ctx.inputs


def with_backward_over_floor(forward: OpBenchmark) -> OpBenchmark:
    """Returns both passes, beside the least that any `autograd.Function` costs the host."""
    return with_backward(forward, None)._replace(floor=functools.partial(_gradients, _Empty.apply))


def first_chosen(settings: Settings, *dtypes: str) -> list[torch.dtype]:
    """Returns a list of the first of `dtypes` that `--dtypes` allows, or an empty one."""
    return [getattr(torch, each) for each in dtypes if each in settings.dtypes][:1]


def on_each_matrix(settings: Settings, benchmark: OpBenchmark, *dtypes: str) -> Outcomes:
    """Runs the benchmark on each chosen matrix, in the first of `dtypes` that is allowed."""
    for dtype, shape in itertools.product(first_chosen(settings, *dtypes), settings.matrices):
        yield from run(settings, benchmark, shape, dtype)
