"""What the benchmarks of the ops over rows share."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln.bench import _op_benchmark, _peers
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._workloads import Shape

DTYPES = "bfloat16", "float16", "float32"

Function = Callable[..., Any]


def input_shapes(matrices: int, vectors: int) -> Callable[[Shape], Sequence[Shape]]:
    return lambda shape: [shape] * matrices + [shape[-1:]] * vectors


def beside_torch(
    name: str, matrices: int, vectors: int, passes: int, formula: Function, ours: Function
) -> OpBenchmark:
    """Returns a benchmark of `ours` beside `formula`, both eager and under torch.compile."""
    contenders = {
        "opkiln.ops": Contender(ours),
        "torch": Contender(formula),
        "torch.compile": _op_benchmark.compiled(formula),
    }
    return OpBenchmark(
        name, input_shapes(matrices, vectors), formula, lambda size: passes * size, contenders
    )


def with_liger(
    benchmark: OpBenchmark, notes: list[str], module: str, name: str, *rest: object
) -> OpBenchmark:
    """Adds Liger's function, if it is installed. `rest` follows the inputs in its call."""
    if _peers.is_importable("liger_kernel", "Liger", notes):
        function = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name).apply
        benchmark.contenders["Liger"] = Contender(lambda *inputs: function(*inputs, *rest))
    return benchmark


def into_new_tensors(function: Function, outputs: int, *rest: object) -> Contender:
    """Adapts a function of DeepSpeed's, which writes its results to its first arguments."""

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        function(*tensors, *rest)
        return tensors[:outputs]

    return Contender(
        call, lambda x, *others: [*(torch.empty_like(x) for _ in range(outputs)), x, *others]
    )
