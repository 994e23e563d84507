"""Softmax beside torch's and Liger's."""

from torch.nn import functional

from opkiln import ops
from opkiln.bench import _op_benchmark
from opkiln.bench._families._row_ops import (
    DTYPES,
    beside_torch,
    with_liger,
)
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import OpBenchmark
from opkiln.bench._settings import Settings

ON_GPU = ["softmax"]


def softmax_benchmark(notes: list[str]) -> OpBenchmark:
    functions = (lambda x: functional.softmax(x, -1)), (lambda x: ops.softmax(x, -1))
    benchmark = beside_torch("softmax", 1, 0, 2, *functions)
    return with_liger(benchmark, notes, "softmax", "LigerSoftmaxFunction")


def softmax(settings: Settings) -> Outcomes:
    notes: list[str] = []
    yield from _op_benchmark.on_each_matrix(settings, softmax_benchmark(notes), *DTYPES)
    yield from notes
