"""What the benchmarks of the ops over rows share."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln.bench import _contest, _peers
from opkiln.bench._contest import Contest, Entry
from opkiln.bench._workloads import Shape

DTYPES = "bfloat16", "float16", "float32"

Function = Callable[..., Any]


def input_shapes(matrices: int, vectors: int) -> Callable[[Shape], Sequence[Shape]]:
    return lambda shape: [shape] * matrices + [shape[-1:]] * vectors


def beside_torch(
    name: str, matrices: int, vectors: int, passes: int, formula: Function, ours: Function
) -> Contest:
    """`formula` is also torch's entry."""
    entries = {
        "opkiln.ops": Entry(ours),
        "torch": Entry(formula),
        "torch.compile": _contest.compiled(formula),
    }
    return Contest(
        name, input_shapes(matrices, vectors), formula, lambda size: passes * size, entries
    )


def with_liger(
    contest: Contest, notes: list[str], module: str, name: str, *rest: object
) -> Contest:
    """`rest` follows the inputs in the call of Liger's function."""
    if _peers.is_importable("liger_kernel", "Liger", notes):
        function = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name).apply
        contest.entries["Liger"] = Entry(lambda *inputs: function(*inputs, *rest))
    return contest


def into_new_tensors(function: Function, outputs: int, *rest: object) -> Entry:
    """For a function of DeepSpeed's, which writes its first arguments."""

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        function(*tensors, *rest)
        return tensors[:outputs]

    return Entry(
        call, lambda x, *others: [*(torch.empty_like(x) for _ in range(outputs)), x, *others]
    )
