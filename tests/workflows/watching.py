"""Shows whose code a workflow ran."""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn
from unittest import mock

import torch.utils.cpp_extension


def _refuse(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(f"DeepSpeed tried to compile {name}")


def no_compiler() -> Any:
    """Returns a patch, to enter or to start."""
    return mock.patch.object(torch.utils.cpp_extension, "load", _refuse)


@contextlib.contextmanager
def served_calls() -> Iterator[set[str]]:
    """Gives the set of opkiln's functions that DeepSpeed has called, as `op.function`."""
    from opkiln.deepspeed._hook.serving import ServedOp
    from opkiln.deepspeed._ops import fused_lamb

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

    # The hook gathers the calls of a FusedLamb whose op is served, and passes them to this.
    together = noting("fused_lamb.together", fused_lamb.together)
    with (
        mock.patch.object(ServedOp, "__getattribute__", look_up),
        mock.patch.object(fused_lamb, "together", together),
    ):
        yield calls
