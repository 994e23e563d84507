"""The ops over rows, on rows that their fast kernels do not take."""

from collections.abc import Iterable

from opkiln.bench import _op_benchmark, _workloads
from opkiln.bench._families._row_ops import DTYPES
from opkiln.bench._families.activation import bias_gelu_benchmark, swiglu_benchmark
from opkiln.bench._families.norm import layer_norm_benchmark, rms_norm_benchmark
from opkiln.bench._families.quantize import both_ways
from opkiln.bench._families.softmax import softmax_benchmark
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import OpBenchmark
from opkiln.bench._settings import Settings
from opkiln.bench._workloads import Shape

ON_GPU = ["unaligned-rows", "long-rows"]


def _reductions(notes: list[str]) -> list[OpBenchmark]:
    """Returns the ops that need a whole row before they can write any of it."""
    makers = rms_norm_benchmark, layer_norm_benchmark, softmax_benchmark
    forwards = [make(notes) for make in makers]
    backwards = [_op_benchmark.with_backward(each, lambda size: 5 * size) for each in forwards]
    quantize, _ = both_ways("int8", 8, {})
    return [*forwards, *backwards, quantize]


def _run(settings: Settings, benchmarks: Iterable[OpBenchmark], shape: Shape) -> Outcomes:
    for dtype in _op_benchmark.first_chosen(settings, *DTYPES):
        for benchmark in benchmarks:
            yield from _op_benchmark.run(settings, benchmark, shape, dtype)


def unaligned_rows(settings: Settings) -> Outcomes:
    notes: list[str] = []
    _, dequantize = both_ways("int8", 8, {})
    elementwise = [dequantize, swiglu_benchmark(notes), bias_gelu_benchmark("gelu")]
    yield from _run(settings, _reductions(notes) + elementwise, _workloads.UNALIGNED_ROWS)
    yield from notes


def long_rows(settings: Settings) -> Outcomes:
    """The elementwise ops are left out, as their fast kernels take rows of any length."""
    notes: list[str] = []
    yield from _run(settings, _reductions(notes), _workloads.LONG_ROWS)
    yield from notes
