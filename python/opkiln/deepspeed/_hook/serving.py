"""Decides between opkiln's op and DeepSpeed's own build of it."""

import contextlib
import contextvars
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

import opkiln
from opkiln import _catalog, _code_objects, _requirements

_OPS = {op.deepspeed_name: op for op in _catalog.OPS}

# While DeepSpeed builds an op itself, it must see its own, unpatched answers about that op.
_left_to_deepspeed: contextvars.ContextVar[str] = contextvars.ContextVar("op", default="")


@functools.cache
def _say_once(line: str) -> None:
    print(line, file=sys.stderr)


def _announce() -> None:
    _say_once(f"opkiln {opkiln.__version__} is serving DeepSpeed's ops.")


def is_left_to_deepspeed(name: str) -> bool:
    building = _requirements.with_partners({_left_to_deepspeed.get()})
    return name in _requirements.skipped_ops(os.environ) or name in building


@contextlib.contextmanager
def left_to_deepspeed(name: str) -> Iterator[None]:
    token = _left_to_deepspeed.set(name)
    try:
        yield
    finally:
        _left_to_deepspeed.reset(token)


def is_older_than(release: tuple[int, ...]) -> bool:
    version = _requirements.release(getattr(sys.modules.get("deepspeed"), "__version__", ""))
    # A checkout that was never installed says 0.0.0, and one still being imported says nothing.
    return (0, 0) < version < release


def is_offered(name: str) -> bool:
    """Whether opkiln has the op, and may serve it. This does not touch the GPU."""
    if name not in _OPS or is_left_to_deepspeed(name):
        return False
    return not is_older_than(_requirements.OLDEST_DEEPSPEED)


def is_offered_for_host(name: str) -> bool:
    return is_offered(name) and not _OPS[name].gpu_families


def _can_run(op: _catalog.Op) -> bool:
    """Returns False on another kind of accelerator. Raises on GPUs, if opkiln can run on none."""
    import torch
    from deepspeed.accelerator import get_accelerator

    from opkiln import _devices, _placement

    _requirements.require_torch()
    if not op.gpu_families:
        return True
    example = torch.empty(0, device=get_accelerator().device_name())
    place = _placement.placement(example)
    if place is None:
        return example.is_cpu

    # The current device may be an integrated GPU, with the model on another.
    errors = []
    for ordinal in range(place.device.driver.device_count()):
        try:
            for family in op.gpu_families:
                _code_objects.select(family, _devices.device(place.vendor, ordinal).architecture)
        except _code_objects.NoCodeError as error:
            errors.append(error)
        else:
            return True
    raise errors[place.ordinal]


def expects_to_serve(name: str) -> bool:
    """The answer to give where the GPU must not be touched, whatever its architecture."""
    from deepspeed.accelerator import get_accelerator

    return is_offered(name) and get_accelerator()._name in ("cpu", "cuda")


def serves(name: str) -> bool:
    try:
        return is_offered(name) and _can_run(_OPS[name])
    except Exception:  # `load` says why.
        return False


def _own_build(name: str, load_own: Callable[[], Any], why: Exception | None = None) -> Any:
    """Returns DeepSpeed's own op. `why` is what kept opkiln from serving it, if it would have."""
    if why is not None:
        _say_once(f"{why} Leaving {name} to DeepSpeed.")
    try:
        with left_to_deepspeed(name):
            return load_own()
    except Exception as error:
        if why is None:
            raise
        raise RuntimeError(
            f"{why}\nDeepSpeed could not build {name} itself either: {error}"
        ) from error


class ServedOp(ModuleType):
    """Stands where DeepSpeed expects its compiled module."""

    def __init__(self, op: _catalog.Op, load_own: Callable[[], Any]) -> None:
        super().__init__(op.deepspeed_name, f"opkiln's {op.deepspeed_name}")
        self._load_own = load_own
        self._keeps_state = op.keeps_state
        adapter = importlib.import_module(op.adapter)
        for name in adapter.__all__:
            member = getattr(adapter, name)
            if isinstance(member, FunctionType) and not op.keeps_state:
                member = self._with_own_build_for_other_gpus(name, member)
            setattr(self, name, member)

    def _with_own_build_for_other_gpus(
        self, name: str, function: Callable[..., Any]
    ) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except _code_objects.NoCodeError as error:
                own = _own_build(self.__name__, self._load_own, error)
            # It takes only its own enums.
            own_args = (getattr(own, arg.name) if isinstance(arg, Enum) else arg for arg in args)
            return getattr(own, name)(*own_args, **kwargs)

        return wrapper

    def __getattr__(self, name: str) -> Any:
        lacking = AttributeError(f"opkiln's {self.__name__} has no function {name}.")
        if name.startswith("_"):
            raise lacking
        if self._keeps_state:
            raise AttributeError(
                f"{lacking} Set OPKILN_DEEPSPEED_SKIP={self.__name__} to use DeepSpeed's own."
            )
        try:
            return getattr(_own_build(self.__name__, self._load_own, lacking), name)
        except RuntimeError as error:
            raise AttributeError(*error.args) from error


def load(name: str, load_own: Callable[[], Any]) -> Any:
    """What `OpBuilder.load` returns for the op `name`."""
    if not is_offered(name):
        return _own_build(name, load_own)
    try:
        served = ServedOp(_OPS[name], load_own) if _can_run(_OPS[name]) else None
    except Exception as error:  # No code for these GPUs, an old torch, or a damaged install.
        return _own_build(name, load_own, error)
    if served is None:
        return _own_build(name, load_own)
    _announce()
    return served


def in_place_of(own: Callable[..., Any], name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    """Returns what calls `ours` if the op is served, and otherwise DeepSpeed's Python, `own`."""
    import torch

    was_served = expects_to_serve(name)  # torch.compile cannot trace that question.

    @functools.wraps(own)
    def routed(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return (ours if was_served else own)(*args, **kwargs)
        if not expects_to_serve(name):
            return own(*args, **kwargs)
        try:
            result = ours(*args, **kwargs)
        except _code_objects.NoCodeError as error:
            return _own_build(name, functools.partial(own, *args, **kwargs), error)
        _announce()
        return result

    return routed
