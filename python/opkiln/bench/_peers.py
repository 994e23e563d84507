"""The other libraries: DeepSpeed, on opkiln's op and on its own build of it, and Liger."""

import functools
import importlib
import importlib.metadata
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
from opkiln.bench._settings import Settings
from opkiln.deepspeed._hook import serving
from opkiln.deepspeed._hook.serving import ServedOp
from opkiln.diagnosis._privacy import anonymous

OptimizerFactory = Callable[..., torch.optim.Optimizer]


def is_importable(package: str, title: str, notes: list[str]) -> bool:
    """Says in `notes` which release the package is, or why it is not among the peers."""
    if importlib.util.find_spec(package) is None:
        notes.append(f"{title} is not installed, so it is not among the peers.")
        return False
    try:
        module = importlib.import_module(package)
        version = getattr(module, "__version__", None) or importlib.metadata.version(package)
    except Exception as error:
        notes.append(f"{title} does not import: {anonymous(_child.describe(error))}")
        return False
    notes.append(f"{title} is {version}.")
    return True


def own_build(builder: Any) -> Any:
    """Has DeepSpeed compile its own op. Returns the module, or a note on why it could not."""
    print(f"DeepSpeed is building its own {builder.name}, which can take minutes.", file=sys.stderr)
    try:
        with serving.left_to_deepspeed(builder.name):
            if builder.name == "async_io":  # `load` first builds pin_memory, which it links to.
                own = builder.load(verbose=False)
            else:
                own = builder.jit_load(verbose=False)
    except Exception as error:  # DeepSpeed's builds fail in many ways.
        reason = anonymous(_child.describe(error))
        return f"DeepSpeed could not build its own {builder.name}: {reason}"
    if not getattr(own, "__file__", "").endswith(".so"):
        raise BenchmarkError(f"DeepSpeed's own op should be a compiled module, but is {own!r}.")
    return own


def modules(settings: Settings, name: str, notes: list[str]) -> dict[str, Any]:
    """Returns opkiln's and DeepSpeed's builds of an op. `notes` says why either is missing."""
    opkiln.deepspeed.enable()
    if not is_importable("deepspeed", "DeepSpeed", notes):
        return {}
    builder = getattr(
        importlib.import_module("deepspeed.ops.op_builder"), _catalog.BY_NAME[name].builder, None
    )
    if builder is None:
        notes.append(f"This DeepSpeed has no {name}.")
        return {}
    served = builder().load()
    if not isinstance(served, ServedOp):
        raise BenchmarkError("DeepSpeed did not get opkiln's op. Is OPKILN_DEEPSPEED_SKIP set?")
    if name not in settings.deepspeed_builds:
        settings.deepspeed_builds[name] = own_build(builder())
    own = settings.deepspeed_builds[name]
    if isinstance(own, str):
        notes.append(own)
        return {"DeepSpeed on opkiln": served}
    return {"DeepSpeed on opkiln": served, "DeepSpeed": own}


def required_modules(settings: Settings, name: str, notes: list[str]) -> dict[str, Any]:
    """Returns `modules` for an op that cannot be timed at all without DeepSpeed."""
    found = modules(settings, name, notes)
    if not found:
        notes.append(f"{name} has no interface but DeepSpeed's, so it was not timed.")
    return found


def _on_module(op: _catalog.Op, class_name: str, module: Any, *args: Any, **kwargs: Any) -> Any:
    front_end = importlib.import_module(op.front_end)
    with mock.patch.object(
        front_end, op.builder, return_value=SimpleNamespace(load=lambda: module)
    ):
        return getattr(front_end, class_name)(*args, **kwargs)


def optimizers(
    settings: Settings, name: str, class_name: str, notes: list[str]
) -> dict[str, OptimizerFactory]:
    """Returns DeepSpeed's optimizer class, bound to each build that `modules` finds."""
    return {
        title: functools.partial(_on_module, _catalog.BY_NAME[name], class_name, module)
        for title, module in modules(settings, name, notes).items()
    }
