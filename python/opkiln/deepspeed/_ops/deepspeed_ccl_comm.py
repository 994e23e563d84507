"""DeepSpeed's `deepspeed_ccl_comm` op: the collectives of its `ccl` backend, without oneCCL.

Sums go through shared memory, and the rest to torch.distributed. That has already connected the
ranks, so the addresses that they exchange for oneCCL's key-value store mean nothing here. As in
DeepSpeed's op, a group is the list of its ranks, and every call has finished when it returns.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from opkiln._all_reduce import world
from opkiln._core import scalars

__all__ = [
    "all_reduce",
    "all_reduce_caching",
    "barrier",
    "broadcast",
    "get_available_coll",
    "get_kvs_addr",
    "get_rank",
    "get_sub_kvs_addr",
    "get_world_size",
    "inference_all_reduce",
    "initialize",
    "initialize_sub_comm",
]

_ADDRESS_BYTES = 256  # As in oneCCL.
# The compiler must not trace the ranks' handshake. It cannot enter DeepSpeed's op either.
_untraced: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


def _process_group(ranks: Sequence[int]) -> Any:
    """Returns the oldest group of those ranks, which is the same one on all of them.

    A new group would need every rank of the world, and only its members call this op. torch has no
    public list of its groups.
    """
    wanted = list(ranks)
    for group, members in list(distributed.distributed_c10d._world.pg_group_ranks.items()):
        if isinstance(group, distributed.ProcessGroup) and list(members) == wanted:
            return group
    raise ValueError(f"This rank is in no process group of the ranks {wanted}; call new_group.")


def _check_place(size: int, rank: int, group: Any) -> None:
    given = scalars.integer("rank", rank), scalars.integer("size", size)
    actual = distributed.get_rank(group), distributed.get_world_size(group)
    if given != actual:
        raise ValueError("This process is rank {} of {}, not {} of {}.".format(*actual, *given))


class _Finished(distributed.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def _handle(async_op: bool) -> Any:
    """DeepSpeed hands the result to callers that wait on it."""
    return _Finished() if async_op else None


def get_kvs_addr(rank: int) -> list[int]:
    return [0] * _ADDRESS_BYTES


def get_sub_kvs_addr(first: bool) -> list[int]:
    return [0] * _ADDRESS_BYTES


def initialize(size: int, rank: int, kvs_data: Tensor) -> None:
    _check_place(size, rank, None)


def initialize_sub_comm(size: int, rank: int, kvs_data: Tensor, ranks: Sequence[int]) -> None:
    _check_place(size, rank, _process_group(ranks))


def get_rank(group: int = 0) -> int:
    return distributed.get_rank()


def get_world_size(group: int = 0) -> int:
    return distributed.get_world_size()


def get_available_coll() -> list[str]:
    return ["broadcast", "all_reduce", "inference_all_reduce", "all_reduce_caching", "barrier"]


@_untraced
def broadcast(data: Tensor, src: int, group: Sequence[int], async_op: bool) -> Any:
    """`src` is an index into `group`."""
    if not 0 <= scalars.integer("src", src) < len(group):
        raise ValueError(f"src must be an index into the ranks {list(group)}, not {src}.")
    distributed.broadcast(data, group[src], _process_group(group))
    return _handle(async_op)


@_untraced
def all_reduce(data: Tensor, op: Any, group: Sequence[int], async_op: bool) -> Any:
    world.all_reduce(data, op, _process_group(group))
    return _handle(async_op)


def all_reduce_caching(
    data: Tensor, op: Any, match_id: str, group: Sequence[int], async_op: bool
) -> Any:
    """oneCCL would keep a schedule for each `match_id`. The shared memory needs none."""
    return all_reduce(data, op, group, async_op)


@_untraced
def inference_all_reduce(data: Tensor, op: Any) -> None:
    world.all_reduce(data, op)


@_untraced
def barrier(group: Sequence[int], async_op: bool) -> Any:
    distributed.barrier(_process_group(group))
    return _handle(async_op)
