"""`FP6Linear` beside torch's layer in 16 bits. A workload is the shape of the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import opkiln.nn
from opkiln.bench import _op_benchmark, _workloads
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._settings import Settings

ON_GPU = ["fp6"]

_FEW_TOKENS, _MANY_TOKENS = (1, 8, 16), 2048
_TOLERANCE = 0.07  # E3M2's relative error on normally distributed weights, with a little room.


def _layer(input: Tensor, weight: Tensor) -> tuple[torch.nn.Module, Tensor]:
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return layer, input


def _packed(input: Tensor, weight: Tensor) -> Sequence[Any]:
    return opkiln.nn.FP6Linear.from_linear(_layer(input, weight)[0]), input


def _benchmark_of(tokens: int) -> OpBenchmark:
    return OpBenchmark(
        f"FP6, {tokens} by",
        lambda shape: [(tokens, shape[1]), shape],
        functional.linear,
        (lambda size: 6 / 8) if tokens in _FEW_TOKENS else None,
        {
            name: Contender(lambda layer, input: layer(input), prepare)
            for name, prepare in (("opkiln.nn", _packed), ("torch", _layer))
        },
        _TOLERANCE,
    )


def fp6(settings: Settings) -> Outcomes:
    for dtype in _op_benchmark.first_chosen(settings, "float16", "bfloat16"):
        for shape in _workloads.WEIGHTS:
            for tokens in (*_FEW_TOKENS, _MANY_TOKENS):
                yield from _op_benchmark.run(settings, _benchmark_of(tokens), shape, dtype)
