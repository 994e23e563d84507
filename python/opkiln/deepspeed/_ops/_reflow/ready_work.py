"""Previews that run together, each chunk of which goes to the GPU as soon as it is written."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from opkiln import _native
from opkiln._core import scalars
from opkiln._multi_tensor.run import run_updates
from opkiln._multi_tensor.update import Update


class _Chunk(NamedTuple):
    blocks: int  # It is written once so many of the backlog's blocks have finished.
    # These views are made beforehand, as each call of torch's must win the GIL back afterwards.
    source: torch.Tensor
    destination: torch.Tensor


class ReadyWork:
    """Collects previews, to run them later and copy their weights to `destination`.

    Args:
        destination: The model's flat 16-bit weights.
        stream: The stream for the copies, on the destination's device.
        chunk_elems: The most elements in one copy.
    """

    def __init__(self, destination: torch.Tensor, stream: Any, chunk_elems: int) -> None:
        if destination.dim() != 1 or not destination.is_contiguous():
            raise ValueError("destination must be contiguous, with one dimension; flatten it.")
        device = torch.device("cpu") if stream is None else stream.device
        if device != destination.device:
            raise ValueError(f"stream must be on {destination.device}, like destination.")
        if scalars.integer("chunk_elems", chunk_elems) < 1:
            raise ValueError(f"chunk_elems must be at least 1, not {chunk_elems}.")
        self._destination, self._stream = destination.detach(), stream
        self._chunk_size = int(chunk_elems)
        self._backlog = self._running = _native.Backlog()
        self._updates: list[Update] = []  # They keep alive what the backlog points to.
        self._chunks: list[_Chunk] = []
        self._threads = 1
        self._lock = threading.Lock()  # It keeps `add` from a backlog that has started.
        self._has_started = self._is_cancelled = False

    def add(self, preview: Update, offset: int, threads: int) -> None:
        """Queues a preview of one flat tensor, whose weights go to the destination at `offset`."""
        (source,), room = preview.columns[-1], self._destination.numel()
        size, offset = source.numel(), scalars.integer("destination_offset", offset)
        if source.dtype != self._destination.dtype:
            raise TypeError(
                f"half_params must be {self._destination.dtype}, like the destination, not "
                f"{source.dtype}."
            )
        if not 0 <= offset <= room - size:
            raise ValueError(
                f"{size} elements at a destination_offset of {offset} do not fit in a destination "
                f"of {room}."
            )
        with self._lock:
            self._check_fresh()
            first = self._backlog.blocks
            self._updates.append(preview)
            run_updates([preview._replace(backlog=self._backlog)])
            self._threads, source = threads, source.detach()
            for start in range(0, size, self._chunk_size):
                end = min(start + self._chunk_size, size)
                blocks = first + -(-end // _native.CPU_TILE_SIZE)
                destination = self._destination[offset + start : offset + end]
                self._chunks.append(_Chunk(blocks, source[start:end], destination))

    def run(self, take_next: Callable[[], "ReadyWork | None"]) -> None:
        """Runs this work, and then each that `take_next` returns, until it returns None.

        The copies have been queued on the stream when this returns, but may not have finished.
        """

        def take() -> ReadyWork | None:
            work = None if self._is_cancelled else take_next()
            if work is not None:
                if work._stream != self._stream:
                    raise ValueError("The works of one run must have the same stream.")
                work._start()
            return work

        self._start()
        work: ReadyWork | None = self
        with self._on_stream():
            while work is not None:
                self._running = work._backlog
                if self._is_cancelled:
                    break
                work = work._compute_and_copy(take) or take()

    def cancel(self) -> None:
        """Stops `run` from any thread. No copy starts after the one that may be starting now."""
        self._is_cancelled = True
        self._running.cancel()

    def _check_fresh(self) -> None:
        if self._has_started:
            raise RuntimeError("This ReadyWork has already started; make a new one.")

    def _start(self) -> None:
        with self._lock:
            self._check_fresh()
            self._has_started = True

    def _on_stream(self) -> Any:
        if self._destination.is_cpu:
            return contextlib.nullcontext()
        return getattr(torch, self._destination.device.type).stream(self._stream)

    def _compute_and_copy(self, take: Callable[[], "ReadyWork | None"]) -> "ReadyWork | None":
        """Returns the next work, if it could be set up while the helpers computed this one."""
        successor = None

        def copy(index: int) -> None:
            nonlocal successor
            _, source, destination = self._chunks[index]
            destination.copy_(source, non_blocking=True)
            if index == 0 and len(self._chunks) > 1:
                successor = take()

        self._backlog.run(self._threads, [chunk.blocks for chunk in self._chunks], copy)
        return successor
