"""Caches a call's kernel launch, and replays it when a later call differs only in addresses.

Checking tensors and planning a grid take Python several times as long as the launch itself. Both
depend on nothing but what `_signature` reads, so they need doing only once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from opkiln import _placement
from opkiln._core import custom_op
from opkiln._core.launch import Launch, packer, pointer_fields, recording

_MAX_SIGNATURES = 4096
_OPTION_TYPES = int, float, str, tuple, torch.dtype

Function = TypeVar("Function", bound=Callable[..., Any])


def _signature(arguments: Sequence[object], addresses: list[int]) -> tuple[object, ...] | None:
    """Returns a call's cache key, or None if it has none. Appends its tensors' `addresses`."""
    parts = [custom_op.autocast_state()]
    records = torch.is_grad_enabled()
    for each in arguments:
        if type(each) not in custom_op.PLAIN_TYPES:
            if each is not None and not isinstance(each, _OPTION_TYPES):
                return None
            parts.append(each)
            continue
        tensor: Any = each
        place, address, dtype = _placement.placement(tensor), tensor.data_ptr(), tensor.dtype
        has_memory = address > tensor.storage_offset() * dtype.itemsize
        if place is None or not has_memory or (records and tensor.requires_grad) or tensor.is_neg():
            return None
        addresses.append(address)
        parts += place, dtype, tensor.shape, tensor.stride(), address % 16
    return tuple(parts)


def _allocator(result: Tensor | None, first: Tensor) -> Callable[[Tensor], Tensor] | None:
    """Returns what makes a tensor like `result`, given one like the first argument."""
    if result is None:
        return None
    if (result.dtype, result.shape, result.stride()) == (first.dtype, first.shape, first.stride()):
        return torch.empty_like
    shape, dtype = tuple(result.shape), result.dtype
    return lambda first: first.new_empty(shape, dtype=dtype)


def _make_replay(it: Launch, arguments: Sequence[Any], returned: Any) -> Callable[..., Any] | None:
    """Returns a function that replays a launch on other tensors, or None if that is unsafe.

    A replay is safe only if the launch points to all of the arguments and results, and to nothing
    else.
    """
    is_single = isinstance(returned, Tensor)
    results = [returned] if is_single else list(returned)
    tensors = [each for each in (*arguments, *results) if isinstance(each, Tensor)]
    owners = {tensor.data_ptr(): index for index, tensor in enumerate(tensors) if tensor.numel()}
    pointers = [at for at in pointer_fields(it.struct) if it.fields[at]]
    if (
        {it.fields[at] for at in pointers} != owners.keys()
        or len(owners) != sum(tensor.numel() > 0 for tensor in tensors)
        or not all(each is None or each.is_contiguous() for each in results)
    ):
        return None
    patches = [(at, owners[int(it.fields[at])]) for at in pointers]
    allocators = [_allocator(result, arguments[0]) for result in results]
    send = functools.partial(it.queue.launch, it.kernel, it.blocks, it.threads)
    pack, template, sequence = packer(it.struct).pack, list(it.fields), type(returned)

    def replay(first: Tensor, addresses: list[int]) -> Any:
        results, fields = [], template.copy()
        for allocate in allocators:
            results.append(result := allocate and allocate(first))
            if result is not None:
                addresses.append(result.data_ptr())
        for at, owner in patches:
            fields[at] = addresses[owner]
        send(pack(*fields))
        return results[0] if is_single else sequence(results)

    return replay


_known: dict[object, Callable[..., Any]] = {}
forget = _known.clear


def cached_launch(function: Function) -> Function:
    """Decorates a function so that, if a call makes one launch, like calls replay that launch.

    `function` must take a tensor first, and write nothing but the new tensors that it returns.
    """

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if keywords or torch.compiler.is_compiling() or custom_op.in_dispatch_mode():
            return function(*arguments, **keywords)
        addresses: list[int] = []
        try:
            signature = _signature(arguments, addresses)
            replay = _known.get((function, signature))
        except (RuntimeError, TypeError):  # The op's own checks will report the bad argument.
            signature = replay = None
        if replay is not None:
            return replay(arguments[0], addresses)
        if signature is None:
            return function(*arguments)

        launches: list[Launch] = []
        token = recording.set(launches)
        try:
            returned = function(*arguments)
        finally:
            recording.reset(token)
        if len(launches) == 1 and (replay := _make_replay(launches[0], arguments, returned)):
            if len(_known) >= _MAX_SIGNATURES:
                forget()
            _known[function, signature] = replay
        return returned

    return cast(Function, wrapper)
