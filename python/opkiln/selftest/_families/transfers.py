"""The ops that move tensors to files and back, and the all-reduce between processes.

These are the families `offload` and `all_reduce`. The row's name is part of the command's JSON.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import distributed

from opkiln._all_reduce import segment
from opkiln._all_reduce.segment import Member
from opkiln.deepspeed._ops import deepspeed_ccl_comm as ccl
from opkiln.deepspeed._ops.async_io import aio_handle
from opkiln.deepspeed._ops.pin_memory import pin_handle
from opkiln.selftest._check import Check, Checks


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


def deepspeed_shm_comm(device: torch.device) -> Checks:
    """Two threads stand in for the ranks."""
    descriptor = segment.create("opkiln-selftest", ranks=2)
    members = [Member(descriptor, rank, ranks=2, cores=1, seconds=60) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for dtype in segment.KERNELS:
            for count in (1000, 100_001):
                terms = torch.randn(2, count).to(dtype)
                expected = terms.double().sum(0).expand(2, count)
                list(pool.map(Member.sum, members, terms))
                yield Check(f"deepspeed_shm_comm, {count} of {dtype}", terms, expected)


def deepspeed_ccl_comm(device: torch.device) -> Checks:
    """One rank shows that the op reaches torch.distributed. Its sums are checked above."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # The host's name may not resolve.
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        ccl.initialize(1, 0, torch.tensor(ccl.get_kvs_addr(0), dtype=torch.uint8))
        values = torch.randn(1000)
        expected = values.double()
        ccl.broadcast(values, 0, [0], False)
        ccl.all_reduce(values, distributed.ReduceOp.SUM, [0], True).wait()
        ccl.barrier([0], False)
    finally:
        distributed.destroy_process_group()
    yield Check("deepspeed_ccl_comm", values, expected)
