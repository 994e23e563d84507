"""The ops over rows on inputs so small that the host's time is all that a call takes."""

import random
from collections.abc import Sequence

from torch import Tensor

from opkiln.bench import _op_benchmark, _workloads
from opkiln.bench._families._row_ops import DTYPES
from opkiln.bench._families.activation import bias_gelu_benchmark, swiglu_benchmark
from opkiln.bench._families.norm import layer_norm_benchmark, rms_norm_benchmark
from opkiln.bench._families.softmax import softmax_benchmark
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import OpBenchmark
from opkiln.bench._settings import Settings

ON_GPU = ["small-calls", "small-backward"]


def _benchmarks(notes: list[str]) -> list[OpBenchmark]:
    makers = rms_norm_benchmark, layer_norm_benchmark, softmax_benchmark, swiglu_benchmark
    benchmarks = [*(make(notes) for make in makers), bias_gelu_benchmark("gelu")]
    for benchmark in benchmarks:
        del benchmark.contenders["torch.compile"]
    return [benchmark._replace(bytes_per_element=None) for benchmark in benchmarks]


def _of_every_length(inputs: Sequence[Tensor]) -> list[list[Tensor]]:
    lengths = random.Random(0).sample(range(1, len(inputs[0]) + 1), len(inputs[0]))
    return [[each[:rows] if each.dim() == 2 else each for each in inputs] for rows in lengths]


def _run(settings: Settings, benchmarks: list[OpBenchmark]) -> Outcomes:
    """Times each at one small shape, and then the first with another length at every call."""
    first = benchmarks[0]
    changing = first._replace(
        name=f"{first.name}, up to",
        contenders={name: first.contenders[name] for name in ("opkiln.ops", "torch")},
        variations=_of_every_length,
    )
    for dtype in _op_benchmark.first_chosen(settings, *DTYPES):
        for benchmark in benchmarks:
            yield from _op_benchmark.run(settings, benchmark, _workloads.SMALL, dtype)
        yield from _op_benchmark.run(settings, changing, _workloads.LONGEST, dtype)


def small_calls(settings: Settings) -> Outcomes:
    notes: list[str] = []
    yield from _run(settings, _benchmarks(notes))
    yield from notes


def small_backward(settings: Settings) -> Outcomes:
    notes: list[str] = []
    yield from _run(settings, [*map(_op_benchmark.with_backward_over_floor, _benchmarks(notes))])
    yield from notes
