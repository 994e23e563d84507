"""One read or write, and all that must live until it ends."""

import errno
import operator
from collections.abc import Iterator
from concurrent.futures import Future

import torch

from opkiln import _native
from opkiln.offload._open_file import OpenFile

_NAP_MILLISECONDS = 100  # Between naps, Python handles signals such as Ctrl-C.
_VALIDATED_BYTES = 8 << 20  # At a time.


def wait_for(engine: _native.Engine, outcome: _native.Outcome) -> None:
    while not engine.wait(outcome, _NAP_MILLISECONDS):
        pass


def _cut(tensor: torch.Tensor, most_bytes: int) -> Iterator[torch.Tensor]:
    if tensor.nbytes <= most_bytes:
        yield tensor
        return
    rows = tensor.view(-1) if tensor.is_contiguous() else tensor
    step = most_bytes // rows[0].nbytes
    for first in range(0, len(rows), max(step, 1)):
        yield from [rows[first : first + step]] if step else _cut(rows[first], most_bytes)


class Request:
    """The file holds the tensor's elements in row-major order, from `offset` on."""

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
        self.tensor = tensor.detach()  # The caller may point its own at other memory.
        self.outcomes: dict[int, _native.Outcome] = {}  # By the address of the memory in use.
        self.background: Future[None] | None = None

    def pieces(self, most_bytes: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields views that cover the tensor, each with its offset in the file."""
        offset = self.offset
        for piece in _cut(self.tensor, most_bytes) if self.tensor.numel() else ():
            yield offset, piece
            offset += piece.nbytes

    def outcome_for(self, memory: torch.Tensor) -> _native.Outcome:
        return self.outcomes.setdefault(memory.data_ptr(), _native.Outcome())

    def start(self, memory: torch.Tensor, offset: int) -> None:
        """`memory` is contiguous and on the host: the tensor itself, or its staging."""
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
        """Returns why it failed."""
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
