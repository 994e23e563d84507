"""The all-reduce of two processes, beside gloo's and DeepSpeed's own op."""

import functools
import importlib
import json
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from opkiln import _child
from opkiln.bench import _harness, _peers
from opkiln.bench._harness import Outcomes, Samples
from opkiln.bench._results import BenchmarkError, Comparison, Timing
from opkiln.bench._settings import Settings
from opkiln.deepspeed._ops import deepspeed_shm_comm

ON_CPU = ["all-reduce"]

_RANKS = 2
_SIZES = [16 << 10, 16 << 20]
_SECONDS = 1800
_SAMPLE_SECONDS = 0.002  # Enough calls are timed together to last about this long.

Reduce = Callable[[torch.Tensor], object]


def _deepspeeds_op(rank: int, notes: list[str]) -> dict[str, Reduce]:
    if not _peers.is_importable("deepspeed", "DeepSpeed", notes):
        return {}
    builder = importlib.import_module("deepspeed.ops.op_builder.cpu").ShareMemCommBuilder()
    own = _peers.own_build(builder)
    if isinstance(own, str):
        notes.append(own)
        return {}
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        notes.append("DeepSpeed's all-reduce needs AVX-512, so it is not among the peers.")
        return {}
    own.initialize(_RANKS, rank)
    return {"DeepSpeed": torch.ops.deepspeed.inference_all_reduce_}


def _slowest(value: float) -> float:
    """Returns the largest of the ranks' values."""
    values = torch.tensor([value], dtype=torch.float64)
    distributed.all_reduce(values, distributed.ReduceOp.MAX)
    return values.item()


def _is_right(reduce: Reduce, count: int, dtype: torch.dtype) -> bool:
    terms = torch.randn(_RANKS, count, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = terms.double().sum(0)
    reduce(actual := terms[distributed.get_rank()].clone())
    is_close = torch.allclose(actual.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-6)
    return not _slowest(not is_close)


def _seconds(reduce: Reduce, tensor: torch.Tensor, calls: int) -> float:
    reduce(tensor)  # The ranks leave this call together, and so start the clock together.
    start = time.perf_counter()
    for _ in range(calls):
        reduce(tensor)
    return (time.perf_counter() - start) / calls


def _sample(tensor: torch.Tensor, repeats: int, reduce: Reduce) -> Samples:
    time.sleep(0.05)  # This lets the last contender's threads stop spinning.
    calls = int(_SAMPLE_SECONDS / _slowest(_seconds(reduce, tensor, 3))) + 1
    return Samples([_seconds(reduce, tensor, calls) for _ in range(repeats)])


def run_rank(tell: _child.Tell, rank: str, plan_text: str) -> None:
    plan, notes, times = json.loads(plan_text), list[str](), {}
    store = distributed.FileStore(plan["store"], _RANKS)
    distributed.init_process_group("gloo", store=store, rank=int(rank), world_size=_RANKS)
    deepspeed_shm_comm.define_ops("opkiln_bench")  # DeepSpeed's build has the usual name.
    everyone: dict[str, Reduce] = {
        "opkiln": deepspeed_shm_comm.all_reduce_,
        "opkiln's torch op": torch.ops.opkiln_bench.inference_all_reduce_,
        **_deepspeeds_op(int(rank), notes),
        "gloo": distributed.all_reduce,
    }
    for work, (threads, size, name) in plan["works"].items():
        torch.set_num_threads(threads)
        dtype = getattr(torch, name)
        count = size // dtype.itemsize
        is_right = functools.partial(_is_right, count=count, dtype=dtype)
        verified, left_out = _harness.verify(work, everyone.items(), is_right, "gave a wrong sum")
        notes += left_out
        zeros = torch.zeros(count, dtype=dtype)  # Repeated sums of other values would overflow.
        sample = functools.partial(_sample, zeros, plan["repeats"])
        timings = _harness.compare(work, verified, sample).timings
        times[work] = {timing.contender: _slowest(timing.in_a_loop) for timing in timings}
    tell(times=times, notes=notes)


def _run_ranks(plan: dict[str, Any]) -> dict[str, Any]:
    job = secrets.token_hex(8)  # DeepSpeed's op names its files in /dev/shm for the port.
    env = os.environ | {"LOCAL_SIZE": str(_RANKS), "MASTER_PORT": job, "GLOO_SOCKET_IFNAME": "lo"}

    def run(rank: int) -> _child.Outcome:
        arguments = str(rank), json.dumps(plan)
        outcome = _child.run(f"{__name__}:run_rank", *arguments, seconds=_SECONDS, env=env)
        if outcome.failure:
            failures.append(outcome.failure)
            _child.kill_all()
        return outcome

    failures: list[str] = []
    with ThreadPoolExecutor(_RANKS) as pool:
        try:
            first, *_ = pool.map(run, range(_RANKS))
        finally:
            _child.kill_all()
            for left_behind in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{job}_*"):
                left_behind.unlink()
    if failures:
        raise BenchmarkError(f"A rank of the all-reduce failed: {failures[0]}")
    return first.told


def all_reduce(settings: Settings) -> Outcomes:
    """The thread counts are those of both ranks together."""
    sizes = [4 * settings.own_elements] if settings.own_elements else _SIZES
    works = {
        f"all-reduce {size / 1024:g} KiB {dtype}, {_RANKS}x{each}": (each, size, dtype)
        for each in dict.fromkeys(max(threads // _RANKS, 1) for threads in settings.threads)
        for size in sizes
        for dtype in settings.dtypes
    }
    settings.show_progress("all-reduce, for which DeepSpeed may first build its own op")
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        told = _run_ranks({"store": f"{folder}/store", "works": works, "repeats": settings.repeats})
    for work, times in told["times"].items():
        yield Comparison(
            work, None, [Timing(name, ms, None, None, ms) for name, ms in times.items()]
        )
    yield from told["notes"]
