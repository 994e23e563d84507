"""DeepSpeed's optimizers, on opkiln's op and on DeepSpeed's own build of it."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

import opkiln.deepspeed
from opkiln import _catalog, _child
from opkiln.bench._results import BenchmarkError
from opkiln.deepspeed._serving import ServedOp
from opkiln.diagnosis._privacy import anonymous

Contender = Callable[..., torch.optim.Optimizer]


def _on_module(op: _catalog.Op, class_name: str, module: Any, *args: Any, **kwargs: Any) -> Any:
    front_end = importlib.import_module(op.front_end)
    with mock.patch.object(
        front_end, op.builder, return_value=SimpleNamespace(load=lambda: module)
    ):
        return getattr(front_end, class_name)(*args, **kwargs)


def deepspeed(name: str, class_name: str, notes: list[str]) -> dict[str, Contender]:
    """Returns what can be had of the two, and says in `notes` why not the rest."""
    if importlib.util.find_spec("deepspeed") is None:
        notes.append("DeepSpeed is not installed, so it is not among the peers.")
        return {}
    opkiln.deepspeed.enable()
    try:
        version = importlib.import_module("deepspeed").__version__
    except Exception as error:
        notes.append(f"DeepSpeed does not import: {anonymous(_child.describe(error))}")
        return {}
    notes.append(f"DeepSpeed is {version}.")
    (op,) = (op for op in _catalog.OPS if op.deepspeed_name == name)
    builder = getattr(importlib.import_module(op.front_end), op.builder)

    served = builder().load()
    if not isinstance(served, ServedOp):
        raise BenchmarkError("DeepSpeed did not get opkiln's op. Is OPKILN_DEEPSPEED_SKIP set?")
    on = functools.partial(functools.partial, _on_module, op, class_name)
    contenders: dict[str, Contender] = {"DeepSpeed on opkiln": on(served)}
    print(f"DeepSpeed is building its own {name}, which can take minutes.", file=sys.stderr)
    try:
        own = builder().jit_load(verbose=False)
    except Exception as error:  # The very thing that opkiln is for.
        notes.append(
            f"DeepSpeed could not build its own {name}: {anonymous(_child.describe(error))}"
        )
        return contenders
    if not getattr(own, "__file__", "").endswith(".so"):
        raise BenchmarkError(f"DeepSpeed's own op should be a compiled module, but is {own!r}.")
    return contenders | {"DeepSpeed": on(own)}
