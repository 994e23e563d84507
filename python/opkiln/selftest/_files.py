"""The ops that move tensors to files and back."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from opkiln.deepspeed._ops.async_io import aio_handle
from opkiln.deepspeed._ops.pin_memory import pin_handle
from opkiln.selftest._check import Check

Checks = Iterator[Check]


def transfers(device: torch.device) -> Checks:
    values, handle = torch.randn(600_001), aio_handle(queue_depth=2)
    actual = torch.zeros_like(values).to(device)
    with tempfile.TemporaryDirectory() as folder:
        handle.async_pwrite(values.to(device), Path(folder, "values"), 12)
        handle.async_pread(actual, Path(folder, "values"), 12)
        handle.wait()
    yield Check("through a file", actual, values.double(), slack=0)


def async_io(device: torch.device) -> Checks:
    values = torch.randn(4096)
    with tempfile.TemporaryDirectory() as folder:
        aio_handle().sync_pwrite(values, path := Path(folder, "values"))
        actual = torch.frombuffer(bytearray(path.read_bytes()), dtype=values.dtype)
    yield Check("async_io", actual, values.double(), slack=0)


def pin_memory(device: torch.device) -> Checks:
    handle = pin_handle()
    locked = handle.new_cpu_locked_tensor(1024, torch.empty(0))
    answers = [handle.is_pinned(locked[5:]), handle.free_cpu_locked_tensor(locked)]
    answers.append(not handle.is_pinned(locked))
    yield Check("pin_memory", torch.tensor(answers).float(), torch.ones(3).double())
