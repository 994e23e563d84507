"""Softmax beside torch's and Liger's."""

from torch.nn import functional

from opkiln import ops
from opkiln.bench import _contest
from opkiln.bench._contest import Contest, Results
from opkiln.bench._families._row_ops import (
    DTYPES,
    beside_torch,
    with_liger,
)
from opkiln.bench._settings import Settings

ON_GPU = ["softmax"]


def softmax_benchmark(notes: list[str]) -> Contest:
    functions = (lambda x: functional.softmax(x, -1)), (lambda x: ops.softmax(x, -1))
    contest = beside_torch("softmax", 1, 0, 2, *functions)
    return with_liger(contest, notes, "softmax", "LigerSoftmaxFunction")


def softmax(settings: Settings) -> Results:
    notes: list[str] = []
    yield from _contest.on_each_matrix(settings, softmax_benchmark(notes), *DTYPES)
    yield from notes
