"""Reads and writes of one file beside fio and DeepSpeed's op, and the memory that they take."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opkiln.bench import _fio, _harness, _peers
from opkiln.bench._harness import Outcomes, Samples
from opkiln.bench._settings import Settings
from opkiln.deepspeed._ops.async_io import aio_handle
from opkiln.offload import _engines
from opkiln.offload._engines import EngineConfig
from opkiln.offload._open_file import OpenFile

ON_CPU = ["disk", "disk-memory"]

_BYTES = 2**30
# The first has the defaults of DeepSpeed's config, and the second those of its handle.
_CONFIGS = [EngineConfig(2**20, 8, 1), EngineConfig(2**20, 128, 1)]


def _size_name(size: int) -> str:
    return f"{size / 2**30:g} GiB" if size >= 2**30 else f"{size / 2**20:.3g} MiB"


def _size(settings: Settings) -> int:
    """Returns the file's bytes. `--shapes` counts as float32, and fio needs whole pages."""
    return -(-settings.own_elements // 1024) * 4096 if settings.own_elements else _BYTES


@contextlib.contextmanager
def _scratch_file(settings: Settings) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="opkiln-", dir=settings.folder) as folder:
        yield Path(folder, "values")


def _describe(path: Path) -> str:
    with contextlib.closing(OpenFile(path, writes=True)) as file:
        way = "direct I/O" if file.is_direct else "no direct I/O"
    reason = _engines.why_no_io_uring()
    return f"The folder has {way}. opkiln uses " + (
        f"threads, as {reason}." if reason else "io_uring."
    )


class _Handle:
    """An I/O handle with a buffer that its own op has locked, as DeepSpeed's swappers have."""

    def __init__(
        self, kind: Any, config: EngineConfig, path: Path, values: torch.Tensor, *, on_threads: bool
    ) -> None:
        self._handle = kind(config.block_bytes, config.queue_depth, False, True, config.threads)
        self._buffer = self._handle.new_cpu_locked_tensor(len(values), values)
        self._path, self._values = str(path), values
        self._environment = {"OPKILN_IO_URING": "0"} if on_threads else {}

    def is_right(self) -> bool:
        """Writes the values and reads them back. The first transfer also starts the engine."""
        with mock.patch.dict(os.environ, self._environment):
            self._handle.sync_pwrite(self._buffer.copy_(self._values), self._path)
            stored = torch.from_file(self._path, size=len(self._values), dtype=self._values.dtype)
            is_stored = torch.equal(stored, self._values)
            self._handle.sync_pread(self._buffer.zero_(), self._path)
        return is_stored and torch.equal(self._buffer, self._values)

    def seconds(self, *, writes: bool) -> float:
        call = self._handle.sync_pwrite if writes else self._handle.sync_pread
        start = time.perf_counter()
        call(self._buffer, self._path)
        return time.perf_counter() - start

    def close(self) -> None:
        self._handle.free_cpu_locked_tensor(self._buffer)


def _sample(transfer: Callable[..., float], *, writes: bool) -> Samples:
    return Samples([transfer(writes=writes)])


def _compare(
    settings: Settings,
    kinds: dict[str, Any],
    config: EngineConfig,
    path: Path,
    values: torch.Tensor,
) -> Outcomes:
    with contextlib.ExitStack() as closing:

        def new_handle(name: str) -> _Handle:
            handle = _Handle(kinds[name], config, path, values, on_threads="threads" in name)
            return closing.enter_context(contextlib.closing(handle))

        handles = ((name, new_handle(name)) for name in kinds)
        verified, notes = _harness.verify(None, handles, _Handle.is_right, "gave wrong bytes")
        yield from notes
        contenders: dict[str, Callable[..., float]] = {
            name: handle.seconds for name, handle in verified.items()
        }
        engine = "libaio" if _engines.why_no_io_uring() else "io_uring"
        fio = functools.partial(_fio.seconds, path, values.nbytes, config, engine)
        try:
            fio(writes=True)
            yield f"fio is {_fio.version()}, with {engine}."
            contenders["fio"] = fio
        except _fio.Failure as failure:
            yield f"{failure}, so it is not among the peers."

        for verb in ("write", "read"):
            work = f"{verb} {_size_name(values.nbytes)}, depth {config.queue_depth}"
            settings.show_progress(work)
            sample = functools.partial(_sample, writes=verb == "write")
            comparison = _harness.compare(
                work, contenders, sample, rounds=settings.repeats, alternates=True
            )
            times = {timing.contender: timing.in_a_loop for timing in comparison.timings}
            comparison.limit = times.get("fio")
            yield comparison


def disk(settings: Settings) -> Outcomes:
    notes: list[str] = []
    kinds: dict[str, Any] = {"opkiln": aio_handle, "opkiln on threads": aio_handle}
    if own := _peers.modules(settings, "async_io", notes).get("DeepSpeed"):
        kinds["DeepSpeed"] = own.aio_handle
    values = torch.randint(2**31 - 1, [_size(settings) // 4], dtype=torch.int32, device="cpu")
    with _scratch_file(settings) as path:
        yield _describe(path)
        for config in _CONFIGS:
            yield from _compare(settings, kinds, config, path, values)
    yield from notes


def _kibibytes(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path(file).read_text())[0])


def _extra_mebibytes(config: EngineConfig, path: Path, buffer: torch.Tensor) -> float:
    """Measures the hardest case: memory that is neither pinned nor aligned, at an odd offset."""
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = _kibibytes("/proc/self/status", "VmRSS")
    handle = aio_handle(config.block_bytes, config.queue_depth, intra_op_parallelism=config.threads)
    handle.async_pwrite(buffer[1:], path, 3)
    handle.async_pread(buffer[1:], path, 3)
    handle.wait()
    return (_kibibytes("/proc/self/status", "VmHWM") - before) / 1024


def disk_memory(settings: Settings) -> Outcomes:
    with _scratch_file(settings) as path:
        for size in (_size(settings), 10 * _size(settings)):
            settings.show_progress(f"memory for {_size_name(size)}")
            memory = _kibibytes("/proc/meminfo", "MemAvailable") * 1024
            if 1.25 * size > min(memory, shutil.disk_usage(path.parent).free):
                yield f"There is too little memory or disk to move {_size_name(size)}."
                return
            buffer = torch.ones(size, dtype=torch.uint8, device="cpu")
            for config in _CONFIGS:
                extra = _extra_mebibytes(config, path, buffer)
                yield (
                    f"Writing and reading {_size_name(size)} at depth {config.queue_depth} took "
                    f"{extra:.0f} MiB more memory."
                )
            del buffer
            path.unlink()
