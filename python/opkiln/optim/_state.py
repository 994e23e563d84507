"""Creates optimizer state, and keeps step counts where the kernels need them: by the parameter."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch

from opkiln import _placement
from opkiln._code_objects import NoCodeError
from opkiln._multi_tensor import errors
from opkiln._placement import Placement
from opkiln.optim import _options, _shards
from opkiln.optim._options import Group

_Result = TypeVar("_Result")
_Entries = dict[str, Any]
_COUNTS_IN_A_BLOCK = 128


class Wanted(NamedTuple):
    """The state that each parameter of a group should have, other than `step`."""

    group: Group
    keys: Sequence[str]
    new: Callable[[Group, torch.Tensor, torch.dtype], _Entries]  # Takes the usual dtype last.


class _Need(NamedTuple):
    param: torch.Tensor
    new_entries: Callable[[], _Entries]
    step_count: float


def name_parameter(group_index: int, index: int) -> str:
    return f"param_groups[{group_index}]['params'][{index}]"


def check_keys(name: str, entries: _Entries, keys: Sequence[str]) -> None:
    if missing := [key for key in (*keys, "step") if key not in entries]:
        raise ValueError(
            f"The state of {name} lacks {', '.join(missing)}; is it from another optimizer, or "
            "from other options?"
        )


def _need(name: str, param: torch.Tensor, entries: _Entries, wanted: Wanted) -> _Need | None:
    local = _shards.local(param)
    errors.check_tensor(name, local)
    if not isinstance(entries, dict):
        raise TypeError(f"The state of {name} must be a dict, not {type(entries).__name__}.")
    dtype = _options.state_dtype(wanted.group, name, param)
    if not entries:
        return _Need(param, functools.partial(wanted.new, wanted.group, param, dtype), 0.0)
    check_keys(name, entries, wanted.keys)
    if errors.is_scalar_beside(local, entries["step"]):
        return None
    return _Need(param, dict, float(_shards.local(entries["step"])))


def _new_counts(needs: Sequence[_Need]) -> Iterator[torch.Tensor]:
    """Yields step counts as views of small shared tensors.

    A tensor for each count would take 512 bytes of GPU memory, and with one tensor for all,
    pickling any count would save them all.
    """
    for start in range(0, len(needs), _COUNTS_IN_A_BLOCK):
        values = [need.step_count for need in needs[start : start + _COUNTS_IN_A_BLOCK]]
        counts = _shards.local(needs[0].param).new_zeros(len(values), dtype=torch.float32)
        if any(values):
            counts.copy_(torch.tensor(values, dtype=torch.float32, device="cpu"))
        yield from counts.unbind()


def _allocate(needs: Sequence[_Need]) -> list[_Entries]:
    """Returns the new state for each of `needs`, whose parameters are on one device."""
    pairs = zip(needs, _new_counts(needs), strict=True)
    return [{"step": count} | need.new_entries() for need, count in pairs]


def _outside_capture(
    example: torch.Tensor, place: Placement | None, work: Callable[[], _Result]
) -> _Result:
    """Runs `work` once and now. Captured into a graph, it would zero the state at every replay."""
    if place is None or not place.device.driver.is_capturing(place.ordinal, place.stream):
        return work()
    driver = place.device.driver

    def on_default_stream() -> _Result:
        driver.ignore_captures()
        result = work()
        if own := _placement.placement(example):
            driver.synchronize(own.ordinal, own.stream)
        return result

    # A new thread starts on the default stream, which never captures.
    with ThreadPoolExecutor(max_workers=1) as thread:
        return thread.submit(on_default_stream).result()


@contextlib.contextmanager
def completed(state: dict[torch.Tensor, _Entries], groups: Sequence[Wanted]) -> Iterator[None]:
    """Gives each parameter with a gradient its state, and takes that back if the block raises."""
    needs: dict[Placement | None, list[_Need]] = {}
    for group_index, wanted in enumerate(groups):
        for index, param in enumerate(wanted.group["params"]):
            if param.grad is None:
                continue
            need = _need(name_parameter(group_index, index), param, state.get(param, {}), wanted)
            if need is not None:
                needs.setdefault(_placement.placement(_shards.local(param)), []).append(need)

    all_needs = (need for local in needs.values() for need in local)
    before = {need.param: dict(state.get(need.param, {})) for need in all_needs}
    try:
        for place, local in needs.items():
            example = _shards.local(local[0].param)
            made = _outside_capture(example, place, functools.partial(_allocate, local))
            for need, entries in zip(local, made, strict=True):
                state.setdefault(need.param, {}).update(entries)
        yield
    except (TypeError, ValueError, NoCodeError):  # Checks raise these before any launch.
        for param, entries in before.items():
            if entries:
                state[param].update(entries)
            else:
                state.pop(param, {}).clear()
        raise
