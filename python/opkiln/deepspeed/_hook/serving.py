"""Decides between opkiln's op and DeepSpeed's own build of it.

An op is "offered" if opkiln has it and neither the user nor DeepSpeed's version rules it out. An
offered op is "served" if the wheel can also run it on this machine's accelerator.
"""

import contextlib
import contextvars
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

import opkiln
from opkiln import _catalog, _code_objects, _requirements, _variables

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
    """Within the block, the op is not offered, so DeepSpeed's builder behaves as if unpatched."""
    token = _left_to_deepspeed.set(name)
    try:
        yield
    finally:
        _left_to_deepspeed.reset(token)


def version() -> str:
    return getattr(sys.modules.get("deepspeed"), "__version__", "")


def is_older_than(release: tuple[int, ...]) -> bool:
    """Whether the imported DeepSpeed is known to be older than `release`."""
    # A source checkout reports 0.0.0, and a DeepSpeed that is still being imported has no version
    # yet. Neither counts as old.
    return (0, 0) < _requirements.release(version()) < release


def is_offered(name: str) -> bool:
    """Whether opkiln has the op, and may serve it. This does not touch the GPU."""
    if name not in _catalog.BY_NAME or is_left_to_deepspeed(name):
        return False
    return not is_older_than(_requirements.OLDEST_DEEPSPEED)


def is_offered_for_host(name: str) -> bool:
    return is_offered(name) and not _catalog.BY_NAME[name].gpu_families


def _can_run(op: _catalog.Op) -> bool:
    """Whether opkiln can run the op on DeepSpeed's accelerator.

    The answer is False for an accelerator that is neither a CPU nor an AMD or NVIDIA GPU. If the
    wheel has code for none of the GPUs, this raises NoCodeError.
    """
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

    # Any GPU will do: the current device may be an integrated GPU, with the model on another.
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
    """Predicts `serves` without starting the GPU runtime, by assuming that the wheel has code."""
    from deepspeed.accelerator import get_accelerator

    return is_offered(name) and get_accelerator()._name in ("cpu", "cuda")


def serves(name: str) -> bool:
    """Whether opkiln serves the op. This may start the GPU runtime."""
    try:
        return is_offered(name) and _can_run(_catalog.BY_NAME[name])
    except Exception:  # `load` reports the reason when DeepSpeed asks for the op.
        return False


def _own_build(name: str, load_own: Callable[[], Any], why: Exception | None = None) -> Any:
    """Returns DeepSpeed's own build of the op. `why` is the error that ruled out opkiln's."""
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


def _with_shortcut(function: Callable[..., Any]) -> Callable[..., Any]:
    """If the function is `planned_with_keywords`, sends most calls straight to its plans."""
    from opkiln import _native

    if (quick := getattr(function, "by_position", None)) is None:
        return function
    # `inspect` reads a built-in function's signature from the head of its docstring.
    parameters = ", ".join(inspect.signature(function).parameters)
    doc = f"{function.__name__}({parameters})\n--\n\n{function.__doc__ or ''}"
    return _native.with_shortcut(quick, function, _code_objects.NoCodeError, doc)


class ServedOp(ModuleType):
    """Takes the place of DeepSpeed's compiled extension module, with an adapter's functions.

    Unless the op keeps state, a function that the adapter lacks, or a call on a GPU for which the
    wheel has no code, goes to DeepSpeed's own build.
    """

    def __init__(self, op: _catalog.Op, load_own: Callable[[], Any]) -> None:
        super().__init__(op.deepspeed_name, f"opkiln's {op.deepspeed_name}")
        self._load_own = load_own
        self._keeps_state = op.keeps_state
        # As a method of the class, it would slow the lookup of every other attribute.
        vars(self)["__getattr__"] = self._lacking
        adapter = importlib.import_module(op.adapter)
        for name in adapter.__all__:
            member = getattr(adapter, name)
            if isinstance(member, FunctionType) and not op.keeps_state:
                member = _with_shortcut(self._with_own_build_for_other_gpus(name, member))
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
            # DeepSpeed's build accepts only its own enum types.
            own_args = (getattr(own, arg.name) if isinstance(arg, Enum) else arg for arg in args)
            return getattr(own, name)(*own_args, **kwargs)

        return wrapper

    def _lacking(self, name: str) -> Any:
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


def _explain_compiling(name: str) -> None:
    """Says why opkiln lacks the op, unless the user skips it or DeepSpeed has it prebuilt."""
    if name not in _catalog.NOT_SERVED or is_left_to_deepspeed(name):
        return
    prebuilt = getattr(sys.modules.get("deepspeed.git_version_info"), "installed_ops", {})
    if not prebuilt.get(name):
        _say_once(f"opkiln leaves {name} for DeepSpeed to compile: {_catalog.NOT_SERVED[name]}.")


def load(name: str, load_own: Callable[[], Any]) -> Any:
    """Returns what the patched `OpBuilder.load` gives: a ServedOp, or else `load_own()`."""
    _variables.warn()  # A program may set them after it has imported DeepSpeed.
    if not is_offered(name):
        _explain_compiling(name)
        return _own_build(name, load_own)
    try:
        served = (
            ServedOp(_catalog.BY_NAME[name], load_own) if _can_run(_catalog.BY_NAME[name]) else None
        )
    except Exception as error:  # The wheel may lack code or be damaged, or torch be too old.
        return _own_build(name, load_own, error)
    if served is None:
        return _own_build(name, load_own)
    _announce()
    return served


def in_place_of(own: Callable[..., Any], name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls `ours` if the op is served, and DeepSpeed's `own` if not."""
    import torch

    was_served = expects_to_serve(name)  # torch.compile cannot trace this call.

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
