"""Shows whose code a workflow ran."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn
from unittest import mock

import cpuinfo
import torch.utils.cpp_extension

# Every CPU optimizer of DeepSpeed's asks, and the answer takes a second. This is here because the
# tests and the scripts that they start all import this module.
cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)

_FUSED_LAMB = "opkiln.deepspeed._ops.fused_lamb"


def _refuse(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(f"DeepSpeed tried to compile {name}")


def no_compiler() -> Any:
    """Returns a patch, to enter or to start."""
    return mock.patch.object(torch.utils.cpp_extension, "load", _refuse)


@contextlib.contextmanager
def served_calls() -> Iterator[set[str]]:
    """Gives the set of opkiln's functions that DeepSpeed has called, as `op.function`."""
    from opkiln.deepspeed._hook.serving import ServedOp

    calls = set()

    def noting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            calls.add(name)
            return function(*args, **kwargs)

        return call

    def look_up(op: ModuleType, name: str) -> Any:
        found = ModuleType.__getattribute__(op, name)
        is_served = callable(found) and not name.startswith("_")
        return noting(f"{op.__name__}.{name}", found) if is_served else found

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(ServedOp, "__getattribute__", look_up))
        # The hook gathers the calls of a FusedLamb whose op is served, and passes them to
        # `together`. Only the tests that use that adapter have it.
        if importlib.util.find_spec(_FUSED_LAMB):
            together = noting("fused_lamb.together", importlib.import_module(_FUSED_LAMB).together)
            patches.enter_context(mock.patch(f"{_FUSED_LAMB}.together", together))
        yield calls
