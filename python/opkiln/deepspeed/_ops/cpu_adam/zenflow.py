"""The ZenFlow functions of `cpu_adam`, with which a worker process takes the optimizer steps.

The trainer sends commands to the worker through a ring buffer in shared memory. DeepSpeed allocates
that memory, and `_Control` defines its layout.
"""

import ctypes
import errno
import itertools
import math
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opkiln._multi_tensor import rules
from opkiln.deepspeed._ops.cpu_adam import steps

_MAX_GROUPS = 1024
_HYPERPARAMETERS = ("lr", "beta1", "beta2", "eps", "weight_decay", "bias_correction")
_QUEUE_LENGTH = 4  # DeepSpeed may submit a step before it has waited for the last.
_EXIT = -1

# Calls through ctypes release the GIL. The POSIX semaphores also act as memory barriers between the
# two processes.
_libc = ctypes.CDLL(None, use_errno=True)
_Semaphore = ctypes.c_int64 * 4


class _Command(ctypes.Structure):
    _fields_ = (
        ("buffer", ctypes.c_int64),  # Which of the two buffers to use, or _EXIT.
        ("step", ctypes.c_int64),
        ("numbers", ctypes.c_double * len(_HYPERPARAMETERS) * _MAX_GROUPS),
    )


class _Control(ctypes.Structure):
    _fields_ = (
        ("pending", _Semaphore),
        ("done", _Semaphore),
        ("groups", ctypes.c_int64),
        ("submitted", ctypes.c_int64),  # Only the trainer writes this count.
        ("finished", ctypes.c_int64),  # Only the worker writes this count.
        ("commands", _Command * _QUEUE_LENGTH),
    )


class _Group(NamedTuple):
    # Each of the two buffers holds the parameter, its gradient and its moments.
    buffers: tuple[tuple[torch.Tensor, ...], ...]
    stale: torch.Tensor | None  # A copy of the updated parameter, which the trainer reads later.


class _Worker(NamedTuple):
    optimizer_id: int
    cores: Sequence[int]
    groups: list[_Group]


_workers: dict[int, _Worker] = {}
_handles = itertools.count()


def _worker(handle: int) -> _Worker:
    if handle not in _workers:
        raise ValueError(f"No worker has the handle {handle}; call zenflow_adam_create first.")
    return _workers[handle]


def _acquire(semaphore: "ctypes.Array[ctypes.c_int64]", seconds: float) -> bool:
    fraction, whole = math.modf(time.time() + min(max(seconds, 0.0), 1e9))
    deadline = (ctypes.c_int64 * 2)(int(whole), int(fraction * 1e9))
    while _libc.sem_timedwait(semaphore, deadline) != 0:
        code = ctypes.get_errno()
        if code == errno.ETIMEDOUT:
            return False
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return True


def _send(control: _Control, buffer: int, step: int, numbers: Sequence[Sequence[float]]) -> None:
    if control.submitted - control.finished >= _QUEUE_LENGTH:
        raise RuntimeError(f"{_QUEUE_LENGTH} steps are pending; call zenflow_adam_wait first.")
    command = control.commands[control.submitted % _QUEUE_LENGTH]
    command.buffer, command.step = buffer, step
    for group, values in enumerate(numbers):
        command.numbers[group][:] = values
    control.submitted += 1
    _libc.sem_post(control.pending)


def _step(worker: _Worker, command: _Command) -> None:
    for group, numbers in zip(worker.groups, command.numbers, strict=False):
        param, *others = group.buffers[command.buffer]
        arguments: tuple[Any, ...] = worker.optimizer_id, command.step, *numbers, param, *others
        if group.stale is not None and all(
            each.dtype == torch.float32 for each in (param, *others)
        ):
            steps.run(rules.ADAM_WITH_COPY, 1.0, *arguments, group.stale)
            continue
        steps.run(rules.ADAM, 1.0, *arguments)
        if group.stale is not None:
            group.stale.copy_(param.detach())


def zenflow_adam_create(optimizer_id: int, cores: Sequence[int]) -> int:
    handle = next(_handles)
    _workers[handle] = _Worker(optimizer_id, list(cores), [])
    return handle


def zenflow_adam_register_group(
    handle: int,
    param: torch.Tensor,
    grad0: torch.Tensor,
    grad1: torch.Tensor,
    exp_avg0: torch.Tensor,
    exp_avg1: torch.Tensor,
    exp_avg_sq0: torch.Tensor,
    exp_avg_sq1: torch.Tensor,
    stale: torch.Tensor | None,
) -> None:
    buffers = (param, grad0, exp_avg0, exp_avg_sq0), (param, grad1, exp_avg1, exp_avg_sq1)
    _worker(handle).groups.append(_Group(buffers, stale))


def zenflow_adam_destroy(handle: int) -> None:
    _workers.pop(handle, None)


def zenflow_adam_ctrl_size() -> int:
    return ctypes.sizeof(_Control)


def zenflow_adam_ctrl_init(address: int, groups: int) -> None:
    if not 0 <= groups <= _MAX_GROUPS:
        raise ValueError(f"ZenFlow takes at most {_MAX_GROUPS} groups, not {groups}.")
    control = _Control.from_address(address)
    control.groups, control.submitted, control.finished = groups, 0, 0
    for semaphore in (control.pending, control.done):
        _libc.sem_init(semaphore, True, 0)  # True shares it between processes.


def zenflow_adam_run_worker(handle: int, address: int) -> None:
    """Takes each submitted step, with one thread for each of the worker's cores, until told to
    exit.
    """
    worker, control = _worker(handle), _Control.from_address(address)
    if len(worker.groups) != control.groups:
        raise ValueError(f"{len(worker.groups)} groups are registered, of {control.groups}.")
    if worker.cores:
        os.sched_setaffinity(0, worker.cores)
        torch.set_num_threads(len(worker.cores))
    while _acquire(control.pending, math.inf):
        command = control.commands[control.finished % _QUEUE_LENGTH]
        if command.buffer == _EXIT:
            return
        _step(worker, command)
        control.finished += 1
        _libc.sem_post(control.done)


def zenflow_adam_submit(
    address: int,
    buffer: int,
    step: int,
    lr: Sequence[float],
    beta1: Sequence[float],
    beta2: Sequence[float],
    eps: Sequence[float],
    weight_decay: Sequence[float],
    bias_correction: Sequence[int],
) -> None:
    control = _Control.from_address(address)
    lists = lr, beta1, beta2, eps, weight_decay, bias_correction
    for name, values in zip(_HYPERPARAMETERS, lists, strict=True):
        if len(values) != control.groups:
            raise ValueError(f"{name} has {len(values)} values, for {control.groups} groups.")
    if buffer not in (0, 1):
        raise ValueError(f"The buffer must be 0 or 1, not {buffer}.")
    _send(control, buffer, step, list(zip(*lists, strict=True)))


def zenflow_adam_wait(address: int, timeout_seconds: float) -> bool:
    """Returns whether a step finished in time. Each finished step satisfies exactly one wait."""
    return _acquire(_Control.from_address(address).done, timeout_seconds)


def zenflow_adam_ctrl_exit(address: int) -> None:
    _send(_Control.from_address(address), _EXIT, 0, [])
