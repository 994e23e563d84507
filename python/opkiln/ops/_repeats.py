"""Repeats the launch that a call came to, when the next call differs only in its addresses.

Checking tensors and planning a grid take Python several times as long as the launch itself. Both
depend on nothing but what `_signature` reads, so they need doing only once.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from opkiln import _native, _placement
from opkiln.ops import _library, _structs

_MAX_SIGNATURES = 4096
_OPTION_TYPES = int, float, str, tuple, torch.dtype

Function = TypeVar("Function", bound=Callable[..., Any])


class Launch(NamedTuple):
    queue: _native.Queue
    kernel: _native.Kernel
    blocks: int
    threads: int
    struct: str
    fields: Sequence[float]


_recording: contextvars.ContextVar[list[Launch] | None] = contextvars.ContextVar("", default=None)


def launch(it: Launch) -> None:
    it.queue.launch(it.kernel, it.blocks, it.threads, _structs.packer(it.struct).pack(*it.fields))
    if (launches := _recording.get()) is not None:
        launches.append(it)


def _signature(arguments: Sequence[object], addresses: list[int]) -> tuple[object, ...] | None:
    """Also lists the tensors' addresses. Returns None for a call that must go the long way."""
    parts = [_library.autocast_state()]
    records = torch.is_grad_enabled()
    for each in arguments:
        if type(each) not in _library.PLAIN_TYPES:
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


def _learn(it: Launch, arguments: Sequence[Any], returned: Any) -> Callable[..., Any] | None:
    """Returns None unless the launch used all of the arguments and results, and nothing else."""
    is_single = isinstance(returned, Tensor)
    results = [returned] if is_single else list(returned)
    tensors = [each for each in (*arguments, *results) if isinstance(each, Tensor)]
    owners = {tensor.data_ptr(): index for index, tensor in enumerate(tensors) if tensor.numel()}
    pointers = [at for at in _structs.pointer_fields(it.struct) if it.fields[at]]
    if (
        {it.fields[at] for at in pointers} != owners.keys()
        or len(owners) != sum(tensor.numel() > 0 for tensor in tensors)
        or not all(each is None or each.is_contiguous() for each in results)
    ):
        return None
    patches = [(at, owners[int(it.fields[at])]) for at in pointers]
    allocators = [_allocator(result, arguments[0]) for result in results]
    send = functools.partial(it.queue.launch, it.kernel, it.blocks, it.threads)
    pack, template, sequence = _structs.packer(it.struct).pack, list(it.fields), type(returned)

    def repeat(first: Tensor, addresses: list[int]) -> Any:
        results, fields = [], template.copy()
        for allocate in allocators:
            results.append(result := allocate and allocate(first))
            if result is not None:
                addresses.append(result.data_ptr())
        for at, owner in patches:
            fields[at] = addresses[owner]
        send(pack(*fields))
        return results[0] if is_single else sequence(results)

    return repeat


_known: dict[object, Callable[..., Any]] = {}
forget = _known.clear


def remembered(function: Function) -> Function:
    """`function` takes a tensor first, and writes nothing but the new tensors that it returns."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if keywords or torch.compiler.is_compiling() or _library.is_watched():
            return function(*arguments, **keywords)
        addresses: list[int] = []
        try:
            signature = _signature(arguments, addresses)
            repeat = _known.get((function, signature))
        except (RuntimeError, TypeError):  # Nothing to go by. The checks will say why.
            signature = repeat = None
        if repeat is not None:
            return repeat(arguments[0], addresses)
        if signature is None:
            return function(*arguments)

        launches: list[Launch] = []
        token = _recording.set(launches)
        try:
            returned = function(*arguments)
        finally:
            _recording.reset(token)
        if len(launches) == 1 and (repeat := _learn(launches[0], arguments, returned)):
            if len(_known) >= _MAX_SIGNATURES:
                forget()
            _known[function, signature] = repeat
        return returned

    return cast(Function, wrapper)
