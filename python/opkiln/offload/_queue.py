"""The request queue behind one `aio_handle`. Requests take effect in the order of submission."""

import collections
import contextlib
import errno
import operator
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from opkiln import _native
from opkiln._core import checks, in_place, tensor_reader
from opkiln.offload import _engines, _lifetime, _staging
from opkiln.offload._open_file import OpenFile, Target
from opkiln.offload._request import Request

_MAX_OPEN_REQUESTS = 64  # A request holds two descriptors, and a process usually gets 1,024.
_NAMED_FAILURES = 3


def _check(tensor: torch.Tensor, offset: int, *, writes: bool) -> None:
    checks.check("buffer", tensor, None)
    if tensor.is_meta:
        raise ValueError("buffer has no memory, as it is a meta tensor.")
    checks.common_place(buffer=tensor)
    if not writes and in_place.repeats_itself(tensor):
        raise ValueError("buffer is read into, but its elements share memory; clone it.")
    if not 0 <= offset < 2**63 - tensor.nbytes:
        raise ValueError(f"file_offset must be from 0 to 2**63 less the buffer, not {offset}.")


def _combined_error(failures: list[BaseException]) -> BaseException:
    first, *others = failures
    if not others or not isinstance(first, OSError):
        return first
    named = "; ".join(map(str, others[:_NAMED_FAILURES]))
    text = f"{first.strerror} ({len(others)} more failed too: {named})"
    return OSError(first.errno, text, first.filename)


class Queue:
    """A thread-safe queue of reads and writes. Its worker threads start with the first request."""

    def __init__(self, config: _engines.EngineConfig) -> None:
        self.config = config
        self._requests: collections.deque[Request] = collections.deque()
        self._failures: list[BaseException] = []
        self._submitted = 0
        self.start_afresh()
        _lifetime.watch(self)

    def start_afresh(self) -> None:
        """Resets the lock, the engine and the threads, none of which a forked child can use."""
        while self._requests:  # Requests remain only if Ctrl-C interrupted `paused`.
            file = self._requests.popleft().file
            self._failures.append(file.error(errno.ECANCELED))
            file.close()
        self._lock, self._is_in_use = threading.RLock(), False
        self._engine: _native.Engine | None = None
        self._stagings: dict[bool, _staging.Staging] = {}  # The key is `is_pinned`.
        self._reader = ThreadPoolExecutor(1, "opkiln-read")

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        with self._lock:
            if self._is_in_use:
                raise RuntimeError("A signal handler cannot use the handle that it interrupted.")
            try:
                self._is_in_use = True
                yield
            finally:
                self._is_in_use = False

    def submit(
        self,
        tensor: torch.Tensor,
        target: Target,
        offset: int,
        *,
        writes: bool,
        waits: bool,
        validates: bool = False,
    ) -> int:
        """Starts a request and returns 0. With `waits`, it then does `wait` and returns that."""
        with self._exclusively():
            request = self._open(tensor, target, offset, writes=writes, is_whole=False)
            self._start(request, is_awaited=waits or validates)
            if validates and request.wait() is None:
                request.validate()
            self._submitted += 1
            return self._finish_and_report() if waits else 0

    def run(
        self, tensor: torch.Tensor, target: Target, offset: int, *, writes: bool, validates: bool
    ) -> None:
        """Runs one blocking request, which `wait` does not count. A read must reach the end of the
        file.
        """
        with self._exclusively():
            request = self._open(tensor, target, offset, writes=writes, is_whole=True)
            self._start(request, is_awaited=True)
            failure = request.wait()
            with contextlib.closing(self._requests.pop().file):
                if failure:
                    raise failure
                if validates:
                    request.validate()

    def wait(self) -> int:
        """Waits for every request, even if one fails. Returns how many came since the last wait."""
        with self._exclusively():
            return self._finish_and_report()

    def _open(
        self, tensor: torch.Tensor, target: Target, offset: int, *, writes: bool, is_whole: bool
    ) -> Request:
        _check(tensor, offset := operator.index(offset), writes=writes)
        self._retire_requests()
        if self._engine is None:
            self._engine = _engines.start(self.config)
            _lifetime.close_when_worker_ends(os.getpid())
        file, end = OpenFile(target, writes=writes), offset + tensor.nbytes
        try:
            if writes:
                file.reserve(offset, tensor.nbytes)
            elif (size := file.size()) is not None and (size < end or is_whole):
                self._end_all()  # A pending write may extend the file.
                file.check_size(end, is_exact=is_whole)
        except BaseException:
            file.close()
            raise
        if not writes:
            tensor_reader.mark_written([[tensor]])
        return Request(self._engine, file, tensor, offset, writes=writes)

    def _start(self, request: Request, *, is_awaited: bool) -> None:
        tensor = request.tensor
        is_staged = _staging.is_needed(tensor, may_change=request.writes and not is_awaited)
        in_background = is_staged and not (request.writes or is_awaited)
        # The engine orders the transfers that it is given, but cannot see the copies to and from
        # the staging buffers. So this waits for the earlier requests that could race with one.
        for earlier in self._requests:
            if earlier.background is not None:
                must_end = not in_background
            else:
                must_end = is_staged and earlier.contends_for_memory_with(request)
            if must_end:
                earlier.wait()

        self._requests.append(request)
        if is_staged:
            self._stage(request, in_background=in_background)
        else:
            request.start(tensor, request.offset)

    def _stage(self, request: Request, *, in_background: bool) -> None:
        is_pinned = not request.tensor.is_cpu
        if is_pinned not in self._stagings:
            self._stagings[is_pinned] = _staging.Staging(self.config, is_pinned=is_pinned)
        staging = self._stagings[is_pinned]
        if request.writes:
            staging.write(request)
        # Python starts no thread during exit, so a read then runs in this thread.
        elif in_background and threading.main_thread().is_alive():
            follow = _staging.stream_follower(request.tensor.device)
            request.background = self._reader.submit(self._read, staging, request, follow)
        else:
            staging.read(request)

    def _read(
        self,
        staging: _staging.Staging,
        request: Request,
        follow_stream: Callable[[], None],
    ) -> None:
        """Runs a staged read on the background thread.

        As a bound method, this keeps the queue alive. Otherwise `__del__` could run on that thread
        in the middle of the read, and wait for it forever.
        """
        follow_stream()
        staging.read(request)

    def _end_oldest(self) -> None:
        if failure := self._requests[0].wait():
            self._failures.append(failure)
        try:
            self._requests.popleft().file.close()
        except OSError as error:
            self._failures.append(error)

    def _retire_requests(self) -> None:
        requests = self._requests
        while requests and (len(requests) >= _MAX_OPEN_REQUESTS or requests[0].has_ended()):
            self._end_oldest()

    def _end_all(self) -> None:
        while self._requests:
            self._end_oldest()

    def _finish_and_report(self) -> int:
        self._end_all()
        count, failures = self._submitted, self._failures
        self._submitted, self._failures = 0, []
        if failures:
            raise _combined_error(failures)
        return count

    def close(self) -> None:
        """Waits for every request, and frees the threads and buffers. The queue stays usable."""
        with self._exclusively():
            try:
                self._finish_and_report()
            finally:
                if self._engine is not None and not self._requests:  # Some remain after Ctrl-C.
                    engine = self._engine
                    self._engine = None
                    engine.close()
                    self._stagings.clear()

    __del__ = close  # Python prints what this raises, so no failure goes unseen.

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No I/O runs in the block. The next `wait` still counts and reports every request."""
        with self._lock:
            if not self._is_in_use:
                self._end_all()
            yield
