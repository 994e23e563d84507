"""One read or write, which keeps its tensor and its file alive until it ends."""

import errno
import operator
from collections.abc import Iterator
from concurrent.futures import Future

import torch

from opkiln import _native
from opkiln.offload._open_file import OpenFile

_POLL_MILLISECONDS = 100  # Python handles signals such as Ctrl-C between two polls.
_VALIDATED_BYTES = 8 << 20  # Validation compares this much at a time.


def wait_for(engine: _native.Engine, outcome: _native.Outcome) -> None:
    while not engine.wait(outcome, _POLL_MILLISECONDS):
        pass


def _split(tensor: torch.Tensor, max_bytes: int) -> Iterator[torch.Tensor]:
    """Yields views of at most `max_bytes` that cover the tensor in row-major order."""
    if tensor.nbytes <= max_bytes:
        yield tensor
        return
    rows = tensor.view(-1) if tensor.is_contiguous() else tensor
    step = max_bytes // rows[0].nbytes
    for first in range(0, len(rows), max(step, 1)):
        yield from [rows[first : first + step]] if step else _split(rows[first], max_bytes)


class Request:
    """A transfer between a tensor and a file, which holds it in row-major order from `offset`."""

    def __init__(
        self,
        engine: _native.Engine,
        file: OpenFile,
        tensor: torch.Tensor,
        offset: int,
        *,
        writes: bool,
    ) -> None:
        self.engine, self.file, self.offset, self.writes = engine, file, offset, writes
        self.tensor = tensor.detach()  # The caller may later rebind its tensor's `.data`.
        self.outcomes: dict[int, _native.Outcome] = {}  # The key is the host buffer's address.
        self.background: Future[None] | None = None

    def pieces(self, max_bytes: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields views that cover the tensor, each with its offset in the file."""
        offset = self.offset
        for piece in _split(self.tensor, max_bytes) if self.tensor.numel() else ():
            yield offset, piece
            offset += piece.nbytes

    def outcome_for(self, memory: torch.Tensor) -> _native.Outcome:
        return self.outcomes.setdefault(memory.data_ptr(), _native.Outcome())

    def start(self, memory: torch.Tensor, offset: int) -> None:
        """Submits a transfer of contiguous host `memory`: the tensor, or a staging buffer."""
        outcome, address, size = self.outcome_for(memory), memory.data_ptr(), memory.nbytes
        is_last = offset + size == self.file.grows_to
        self.engine.submit(outcome, self.file.native, self.writes, address, offset, size, is_last)

    def contends_for_memory_with(self, other: "Request") -> bool:
        storages = (each.tensor.untyped_storage().data_ptr() for each in (self, other))
        return operator.eq(*storages) and not (self.writes and other.writes)

    def has_ended(self) -> bool:
        if self.background is not None and not self.background.done():
            return False
        return all(map(self.engine.has_ended, self.outcomes.values()))

    def wait(self) -> BaseException | None:
        """Waits for the request to end, and returns its error, or None if it succeeded."""
        failure = self.background.exception() if self.background else None
        for outcome in self.outcomes.values():
            wait_for(self.engine, outcome)
        codes = (outcome.error for outcome in self.outcomes.values() if outcome.error)
        return next(map(self.file.error, codes), failure)

    def validate(self) -> None:
        for offset, piece in self.pieces(_VALIDATED_BYTES):
            expected = bytearray(piece.nbytes)
            torch.frombuffer(expected, dtype=piece.dtype).view(piece.shape).copy_(piece)
            if self.file.read(offset, piece.nbytes) != expected:
                raise OSError(errno.EIO, "The file differs from the buffer", self.file.name)
