"""The ops over rows on inputs so small that the host's time is all that a call takes."""

from opkiln.bench import _op_benchmark
from opkiln.bench._families._row_ops import (
    DTYPES,
)
from opkiln.bench._families.activation import bias_gelu_benchmark, swiglu_benchmark
from opkiln.bench._families.norm import layer_norm_benchmark, rms_norm_benchmark
from opkiln.bench._families.softmax import softmax_benchmark
from opkiln.bench._harness import Outcomes
from opkiln.bench._settings import Settings

ON_GPU = ["small-calls"]

_SMALL = (4, 1024)


def small_calls(settings: Settings) -> Outcomes:
    notes: list[str] = []
    benchmarks = [
        make(notes)
        for make in (rms_norm_benchmark, layer_norm_benchmark, softmax_benchmark, swiglu_benchmark)
    ]
    for benchmark in (*benchmarks, bias_gelu_benchmark("gelu")):
        del benchmark.contenders["torch.compile"]
        for dtype in _op_benchmark.first_chosen(settings, *DTYPES):
            small = benchmark._replace(bytes_per_element=None)
            yield from _op_benchmark.run(settings, small, _SMALL, dtype)
    yield from notes
