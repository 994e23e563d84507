"""Sums a tensor over torch.distributed's world, through shared memory if all ranks share a host."""

import contextlib
import os
import secrets
import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch import distributed

from opkiln._all_reduce import segment
from opkiln._all_reduce.segment import FORMATS, Member
from opkiln._core import checks, in_place


class _Handshake(NamedTuple):
    """What each rank sends the others when they connect."""

    cores: set[int]
    # Only rank 0 fills these in: its segment's path in /proc, and the name that must be found
    # there.
    path: str = ""
    label: str = ""


class _World(NamedTuple):
    group: "weakref.ref[Any]"
    member: Member | None


_world: _World | None = None


def _gathered(value: Any) -> list[Any]:
    values = [None] * distributed.get_world_size()
    with torch.inference_mode(False):  # An older gloo fails to write to inference tensors.
        distributed.all_gather_object(values, value)
    return values


def _open_segment(offer: _Handshake) -> int:
    """Opens rank 0's segment through /proc, which only the same user may do.

    On another host the same path leads to some other file, so the random label is checked first.
    """
    if not offer.label or offer.label not in os.readlink(offer.path):
        raise FileNotFoundError(offer.path)
    return os.open(offer.path, os.O_RDWR)


def _timeout_seconds(group: Any) -> float:
    try:
        timeout = group._get_backend(torch.device("cpu")).options._timeout
    except (AttributeError, RuntimeError):
        timeout = distributed.constants.default_pg_timeout
    return float(timeout.total_seconds())


def _join(group: Any) -> Member | None:
    """Connects all ranks to one segment. Returns None on every rank if any of them cannot."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    offer, descriptor, member = _Handshake(os.sched_getaffinity(0)), None, None
    if rank == 0:
        label = f"opkiln-{secrets.token_hex(16)}"
        with contextlib.suppress(OSError):
            descriptor = segment.create(label, ranks)
            offer = offer._replace(path=f"/proc/{os.getpid()}/fd/{descriptor}", label=label)
    offers = _gathered(offer)
    cores = len(set().union(*(each.cores for each in offers)))
    with contextlib.suppress(OSError):
        descriptor = _open_segment(offers[0]) if descriptor is None else descriptor
        member = Member(descriptor, rank, ranks, cores, _timeout_seconds(group))
    have_joined = _gathered(member is not None)
    if all(have_joined):
        return member
    if rank == 0:
        warnings.warn(
            f"opkiln sums through torch.distributed, as rank {have_joined.index(False)} cannot "
            "share memory with rank 0. It may be on another host or in another container.",
            stacklevel=1,
        )
    return None


def _enter(group: Any) -> _World:
    global _world
    if group is None:
        raise RuntimeError("The all-reduce needs a process group; call deepspeed.init_distributed.")
    _world = None
    _world = _World(weakref.ref(group), _join(group) if group.size() > 1 else None)
    return _world


def sum_over_world(tensor: torch.Tensor) -> torch.Tensor:
    """Sums in place. Dtypes other than float32, float16 and bfloat16 use torch.distributed."""
    world, group = _world, distributed.group.WORLD
    if world is None or group is None or world.group() is not group:
        world = _enter(group)
    if tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr():
        _sum_dense(world.member, tensor)
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
    else:
        checks.common_place(tensor=tensor)
        with in_place.writing((tensor,), tensor=tensor) as (dense,):
            _sum_dense(world.member, dense)
    return tensor


def _sum_dense(member: Member | None, tensor: torch.Tensor) -> None:
    if member is not None and tensor.dtype in FORMATS:
        member.sum(tensor)
    else:
        distributed.all_reduce(tensor)


def _forget() -> None:
    """Drops the segment in a forked child, which is not a rank."""
    global _world
    _world = None


os.register_at_fork(after_in_child=_forget)
