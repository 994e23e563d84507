"""Streams a tensor of any size, layout and device through a few small host buffers."""

import collections
import ctypes
import functools
import mmap
from collections.abc import Callable

import torch

from opkiln import _native, _placement
from opkiln.offload import _locked
from opkiln.offload._engines import EngineConfig
from opkiln.offload._request import Request, wait_for

# Two buffers fill the drive's queue, one waits behind them, and one is being copied.
_BUFFERS = 4
_MIN_BYTES, _MAX_BYTES = 1 << 20, 32 << 20


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's bytes lie in host memory exactly as they would in a file."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def is_needed(tensor: torch.Tensor, *, may_change: bool) -> bool:
    """Whether the tensor must be staged, rather than given straight to the engine.

    `may_change` says that the caller may overwrite the tensor while the request is in flight, which
    is allowed unless the tensor is pinned.
    """
    if not _is_plain(tensor):
        return True
    return (may_change or bool(_placement.placement(tensor))) and not _locked.is_pinned(tensor)


def _copy(destination: torch.Tensor, source: torch.Tensor) -> None:
    """Copies and blocks until done. A GPU copy is ordered on the current stream."""
    if _is_plain(destination) and _is_plain(source):  # torch's threads hang in a forked child.
        ctypes.memmove(destination.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        with torch.inference_mode():  # Only inference mode may write to an inference tensor.
            destination.copy_(source)
        # torch fills a strided GPU tensor in two steps. It waits for the transfer to a contiguous
        # temporary, but not for the kernel that scatters it, which another stream could overtake.
        if not destination.is_cpu:
            device = destination.device
            torch.get_device_module(device).current_stream(device).synchronize()


def stream_follower(device: torch.device) -> Callable[[], None]:
    """Returns a function that orders its caller's GPU copies after this thread's queued work."""
    if device.type == "cpu":
        return lambda: None
    runtime = torch.get_device_module(device)
    stream = runtime.Stream(device)
    stream.wait_stream(runtime.current_stream(device))
    # The other thread never switches back, because restoring its first stream would create a
    # context on GPU 0.
    return functools.partial(runtime.set_stream, stream)


class _Buffer:
    def __init__(self, size: int, *, is_pinned: bool) -> None:
        if is_pinned:
            self._bytes = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        else:
            self._bytes = torch.frombuffer(_locked.pages(size), dtype=torch.uint8)
        self.outcome = _native.Outcome()  # This tracks the last transfer that used the buffer.

    def like(self, piece: torch.Tensor) -> torch.Tensor:
        return self._bytes[: piece.nbytes].view(piece.dtype).view(piece.shape)


class Staging:
    """A ring of buffers for one request at a time. An error stops the request, which reports it."""

    def __init__(self, config: EngineConfig, *, is_pinned: bool) -> None:
        size = config.block_bytes * config.queue_depth * config.threads // 2
        self._size = min(max(size - size % mmap.PAGESIZE, _MIN_BYTES), _MAX_BYTES)
        self._buffers = collections.deque(
            _Buffer(self._size, is_pinned=is_pinned) for _ in range(_BUFFERS)
        )

    def _next_free(self, request: Request) -> _Buffer:
        self._buffers.rotate()
        wait_for(request.engine, self._buffers[0].outcome)
        return self._buffers[0]

    @staticmethod
    def _start(request: Request, buffer: _Buffer, piece: torch.Tensor, offset: int) -> None:
        memory = buffer.like(piece)
        buffer.outcome = request.outcome_for(memory)
        request.start(memory, offset)

    def write(self, request: Request) -> None:
        """Returns once the last piece is in a buffer, whose write may still be in flight."""
        for offset, piece in request.pieces(self._size):
            buffer = self._next_free(request)
            if request.outcome_for(buffer.like(piece)).error:
                return
            _copy(buffer.like(piece), piece)
            self._start(request, buffer, piece, offset)

    def read(self, request: Request) -> None:
        """Returns once the tensor is filled."""
        in_flight: collections.deque[tuple[_Buffer, torch.Tensor]] = collections.deque()

        def deliver_oldest() -> bool:
            buffer, piece = in_flight.popleft()
            wait_for(request.engine, buffer.outcome)
            if not buffer.outcome.error:
                _copy(piece, buffer.like(piece))
            return not buffer.outcome.error

        for offset, piece in request.pieces(self._size):
            if len(in_flight) == _BUFFERS and not deliver_oldest():
                return
            in_flight.append((buffer := self._next_free(request), piece))
            self._start(request, buffer, piece, offset)
        while in_flight and deliver_oldest():
            pass
