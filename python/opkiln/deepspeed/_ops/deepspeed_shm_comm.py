"""DeepSpeed's `deepspeed_shm_comm` op: an all-reduce of CPU tensors through shared memory.

DeepSpeed calls `initialize`, and then two ops in `torch.ops.deepspeed`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from opkiln._all_reduce import world
from opkiln._core import routing, scalars

__all__ = ["all_reduce_", "initialize", "vector_kernel_level"]

_NAMESPACE = "deepspeed"


def _reduce(tensor: Tensor, op: str, group: Any, *, copies: bool) -> Tensor:
    """An op cannot take a process group, so `group` is its name."""
    found = None if group is None else distributed.distributed_c10d._resolve_process_group(group)
    return world.all_reduce(tensor, op, found, copies=copies)


def _define_pair(
    library: torch.library.Library, name: str, more_arguments: str, reduce: Callable[..., Tensor]
) -> None:
    """Defines an op that returns the result, and its twin that works in place."""
    library.define(f"{name}(Tensor self{more_arguments}) -> Tensor")
    library.define(f"{name}_(Tensor(a!) self{more_arguments}) -> Tensor(a!)")
    # A tensor that only one rank cannot reduce must still get here, so that the others are told.
    library.impl(name, functools.partial(reduce, copies=True), "CompositeExplicitAutograd")
    library.impl(f"{name}_", functools.partial(reduce, copies=False), "CompositeExplicitAutograd")
    library.impl(name, lambda tensor, *_: torch.empty_like(tensor), "Meta")
    library.impl(f"{name}_", lambda tensor, *_: tensor, "Meta")
    pure: Callable[..., Tensor] = getattr(getattr(torch.ops, library.ns), name).default
    library.impl(
        f"{name}_", lambda tensor, *more: tensor.copy_(pure(tensor, *more)), "Functionalize"
    )


@functools.cache
def define_ops(namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "FRAGMENT")
    _define_pair(library, "inference_all_reduce", "", world.sum_over_world)
    _define_pair(library, "_opkiln_all_reduce", ", str op, str? group", _reduce)
    return library


def initialize(size: int, rank: int) -> None:
    """Defines the torch ops. Ranks connect at their first sum, so a job with none pays nothing."""
    if not 0 <= scalars.integer("rank", rank) < scalars.integer("size", size):
        raise ValueError(f"rank must be at least 0 and less than size, not {rank} of {size}.")
    define_ops(_NAMESPACE)


def all_reduce_(tensor: Tensor, op: Any = "SUM", group: Any = None) -> Tensor:
    """Reduces in place. It bypasses the dispatcher, which costs as much as a small sum, unless a
    tracer or a tensor subclass must see the call.
    """
    is_plain = not torch.compiler.is_compiling() and type(tensor) in routing.PLAIN_TYPES
    # A rank outside a group has an integer in its place.
    is_for_op = isinstance(tensor, Tensor) and not isinstance(group, int)
    if (is_plain and not routing.in_dispatch_mode()) or not is_for_op:
        return world.all_reduce(tensor, op, group)
    if (name := world.name_of(op)) == "SUM" and group is None:
        torch.ops.deepspeed.inference_all_reduce_(tensor)
    else:
        torch.ops.deepspeed._opkiln_all_reduce_(tensor, name, getattr(group, "group_name", None))
    return tensor


def vector_kernel_level() -> int:
    """Returns 2, at which DeepSpeed sends every dtype here. opkiln has code for any x86-64 CPU."""
    return 2
