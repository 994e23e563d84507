"""Reduces a tensor over a process group of torch.distributed, once its ranks agree on the call.

Every call takes one turn with the other ranks, even a call that raises. Otherwise they would wait
for it, and then pair their tensors with those of this rank's next call.
"""

import contextlib
import functools
import os
import weakref
from typing import Any

import torch
from torch import distributed

from opkiln._all_reduce.connection import Connection, Correspondent
from opkiln._all_reduce.segment import Member
from opkiln._core import checks, overlap

_OPS = {
    name: getattr(distributed.ReduceOp, name)
    for name in ("SUM", "PRODUCT", "MIN", "MAX", "AVG", "BAND", "BOR", "BXOR")
}

_connections: weakref.WeakKeyDictionary[Any, Connection] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_connections.clear)  # A forked child is not a rank.


def name_of(op: Any) -> Any:
    """Returns the name of a reduction operator of torch's or DeepSpeed's, or else `op` itself."""
    if not isinstance(op, (distributed.ReduceOp.RedOpType, distributed.ReduceOp)):
        return getattr(op, "name", op)
    for name, each in _OPS.items():  # torch 2.4 fails to compile a look at the name of its own.
        if op == each:
            return name
    return op


def _link(group: Any) -> Member | Correspondent | None:
    """Returns the way to the group's other ranks, or None if this rank has none there.

    Each group has its own, even if another has the same ranks, as threads may use the two at once.
    """
    if (world := distributed.group.WORLD) is None:
        raise RuntimeError("The all-reduce needs a process group; call deepspeed.init_distributed.")
    if isinstance(group := world if group is None else group, int):  # This rank is outside it.
        return None
    if not isinstance(group, distributed.ProcessGroup):
        raise TypeError(f"group must be None or a process group, from new_group, not {group!r}.")
    if (connection := _connections.get(group)) is None:
        if group.size() == 1:
            return None
        connection = _connections[group] = Connection()
    return connection.link or connection.complete(group)


def all_reduce(
    tensor: torch.Tensor, op: Any = "SUM", group: Any = None, *, copies: bool = False
) -> torch.Tensor:
    """Reduces in place, or with `copies` into a new tensor. It raises on all ranks or on none."""
    receipt: list[None] = []
    try:
        return _reduce(tensor.clone() if copies else tensor, name_of(op), group, receipt)
    except BaseException:
        with contextlib.suppress(Exception):  # The first error is the one to tell.
            if not receipt and (link := _link(group)):
                link.refuse()
        raise


def sum_over_world(tensor: torch.Tensor, *, copies: bool = False) -> torch.Tensor:
    return all_reduce(tensor, copies=copies)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or a copy, in row-major order, which pairs the ranks' elements."""
    checks.check("tensor", tensor, None)
    # A tensor that has no storage has only its offset for an address.
    if tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize and not tensor.is_meta:
        checks.check_memory("tensor", tensor.data_ptr(), tensor.storage_offset(), tensor)
    if tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj()):
        return tensor
    if overlap.repeats_itself(tensor):
        raise ValueError("tensor is written, but its elements share memory; clone it.")
    return checks.dense(tensor.detach().resolve_conj())


@torch.inference_mode()  # Only inference mode may write to an inference tensor.
def _copy(destination: torch.Tensor, source: torch.Tensor) -> None:
    destination.copy_(source)


def _reduce(tensor: torch.Tensor, op: str, group: Any, receipt: list[None]) -> torch.Tensor:
    if op not in _OPS:
        raise ValueError(f"op must be a ReduceOp, one of {', '.join(_OPS)}, not {op!r}.")
    is_sparse = isinstance(tensor, torch.Tensor) and tensor.is_sparse
    operand = tensor if is_sparse else _dense(tensor)
    by_torch = functools.partial(distributed.all_reduce, operand, _OPS[op], group)
    if link := _link(group):
        link.reduce(operand, op, by_torch, receipt)
    else:
        by_torch()
    if operand is not tensor:
        _copy(tensor, operand)
    elif not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    return tensor
