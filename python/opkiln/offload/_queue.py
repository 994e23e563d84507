"""The request queue behind one `aio_handle`. Requests take effect in the order of submission.

Ctrl-C or a failed allocation can end a call at any line. A call that submits therefore withdraws
its request on any exception, and every other step can be repeated.
"""

import collections
import contextlib
import dataclasses
import errno
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

import torch

from opkiln import _native
from opkiln._core import checks, overlap, scalars, tensor_reader
from opkiln.offload import _engines, _lifetime, _staging
from opkiln.offload._open_file import OpenFile, Target
from opkiln.offload._request import Request

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MAX_OPEN_REQUESTS = 64  # The engine takes time in proportion to these for each new one.
_NAMED_FAILURES = 3


def _check(tensor: torch.Tensor, offset: int, *, writes: bool) -> None:
    checks.check("buffer", tensor, None)
    if tensor.is_meta:
        raise ValueError("buffer has no memory, as it is a meta tensor.")
    checks.check_memory("buffer", tensor.data_ptr(), tensor.storage_offset(), tensor)
    if not writes and overlap.repeats_itself(tensor):
        raise ValueError("buffer is read into, but its elements share memory; clone it.")
    if not 0 <= offset < 2**63 - tensor.nbytes:
        raise ValueError(f"file_offset must be from 0 to 2**63 less the buffer, not {offset}.")


@dataclasses.dataclass
class _Tally:
    """What the next `wait` reports."""

    count: int = 0
    failures: dict[OpenFile, BaseException] = dataclasses.field(default_factory=dict)

    def error(self) -> BaseException | None:
        first, *others = self.failures.values() or [None]
        if not others or not isinstance(first, OSError):
            return first
        named = "; ".join(map(str, others[:_NAMED_FAILURES]))
        text = f"{first.strerror} ({len(others)} more failed too: {named})"
        return OSError(first.errno, text, first.filename)


def _exclusive(
    method: Callable[Concatenate["Queue", _Arguments], _Result],
) -> Callable[Concatenate["Queue", _Arguments], _Result]:
    @functools.wraps(method)
    def guarded(queue: "Queue", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return queue._guard.run(functools.partial(method, queue, *args, **kwargs))

    return guarded


class Queue:
    """A thread-safe queue of reads and writes. Its worker threads start with the first request."""

    _engine: _native.Engine | None = None

    def __init__(self, config: _engines.EngineConfig) -> None:
        self.config = config
        self._requests: collections.deque[Request] = collections.deque()
        self._tally = _Tally()
        self.start_afresh()
        _lifetime.watch(self)

    def start_afresh(self) -> None:
        """Resets the lock, the engine and the buffers, none of which a forked child can use."""
        while self._requests:  # Requests remain only if Ctrl-C interrupted `paused`.
            file = self._requests.popleft().file
            self._tally.failures[file] = file.error(errno.ECANCELED)
            file.close()
        self._lock = threading.RLock()
        self._guard = _native.Guard(self._lock)
        self._engine = None
        self._stagings: dict[bool, _staging.Staging] = {}  # The key is `is_pinned`.

    @_exclusive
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
        request, tally, count = None, self._tally, self._tally.count
        try:
            request = self._open(tensor, target, offset, writes=writes, is_whole=False)
            self._start(request, is_awaited=waits or validates)
            if validates and request.wait() is None:
                self._with_room(request.validate)
            tally.count += 1
            return self._finish_and_report() if waits else 0
        except BaseException:
            tally.count = count
            self._withdraw(request)
            raise

    @_exclusive
    def run(
        self, tensor: torch.Tensor, target: Target, offset: int, *, writes: bool, validates: bool
    ) -> None:
        """Runs one blocking request, which `wait` does not count. A read must reach the end of the
        file.
        """
        request = None
        try:
            request = self._open(tensor, target, offset, writes=writes, is_whole=True)
            self._start(request, is_awaited=True)
            if validates and request.wait() is None:
                self._with_room(request.validate)
            if failure := request.finish():
                raise failure
            self._requests.pop()
        except BaseException:
            self._withdraw(request)
            raise

    @_exclusive
    def wait(self) -> int:
        """Waits for every request, even if one fails. Returns how many came since the last wait."""
        return self._finish_and_report()

    def _open(
        self, tensor: torch.Tensor, target: Target, offset: int, *, writes: bool, is_whole: bool
    ) -> Request:
        _check(tensor, offset := scalars.integer("file_offset", offset), writes=writes)
        self._retire_requests()
        if self._engine is None:
            _lifetime.close_when_worker_ends(os.getpid())
            self._engine = _engines.start(self.config)
        file, end = None, offset + tensor.nbytes
        try:
            file = self._with_room(functools.partial(OpenFile, target, writes=writes), spares=0)
            if writes:
                file.begin_write(offset, end)
                self._mark(file)
            else:
                self._check_readable(file, offset, end, is_whole=is_whole)
                tensor_reader.mark_written([[tensor]])
            return Request(self._engine, file, tensor, offset, writes=writes)
        except BaseException:
            if file is not None:
                file.close()
            raise

    def _with_room(self, opening: Callable[[], _Result], *, spares: int = 1) -> _Result:
        """Calls `opening`. If descriptors have run out, it ends all but the newest `spares`
        requests, and those of other handles, and calls it again.
        """
        try:
            return opening()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
        while len(self._requests) > spares:
            self._end_oldest()
        _lifetime.drain_idle_queues()
        return opening()

    def _mark(self, file: OpenFile) -> None:
        """A file holds only so many marks, so this may end earlier requests to free theirs."""
        while not file.try_to_mark():
            if not self._requests:
                _lifetime.drain_idle_queues()
                file.mark_or_warn()
                return
            self._end_oldest()

    def _check_readable(self, file: OpenFile, begin: int, end: int, *, is_whole: bool) -> None:
        if is_whole or file.is_in_doubt(begin, end):
            self._end_all()  # A pending write may supply what is missing, or extend the file.
            if error := file.why_unreadable(begin, end, is_to_the_end=is_whole):
                raise error

    def _start(self, request: Request, *, is_awaited: bool) -> None:
        tensor = request.tensor
        is_staged = _staging.is_needed(tensor, may_change=request.writes and not is_awaited)
        in_background = is_staged and not (request.writes or is_awaited)
        # The engine orders the transfers that it is given, but cannot see the copies to and from
        # the staging buffers. So this waits for the earlier requests that could race with one.
        last_in_background = None
        for earlier in self._requests:
            if earlier.is_in_background and not earlier.is_cancelled:
                last_in_background = earlier
            elif is_staged and earlier.contends_for_memory_with(request):
                earlier.wait()

        self._requests.append(request)
        if in_background:
            follow = _staging.stream_follower(tensor.device)
            work = functools.partial(self._read, self._staging_for(tensor), request, follow)
            if request.start_in_background(work, after=last_in_background):
                return
        if last_in_background is not None:
            last_in_background.wait()
        if not is_staged:
            request.start(tensor, request.offset)
        elif request.writes:
            self._staging_for(tensor).write(request)
        else:
            self._staging_for(tensor).read(request)

    def _staging_for(self, tensor: torch.Tensor) -> _staging.Staging:
        is_pinned = not tensor.is_cpu
        if is_pinned not in self._stagings:
            self._stagings[is_pinned] = _staging.Staging(self.config, is_pinned=is_pinned)
        return self._stagings[is_pinned]

    def _read(
        self,
        staging: _staging.Staging,
        request: Request,
        follow_stream: Callable[[], None],
    ) -> None:
        """Runs a staged read on a background thread.

        As a bound method, this keeps the queue alive. Otherwise `__del__` could run on that thread
        in the middle of the read, and wait for it forever.
        """
        follow_stream()
        staging.read(request)

    def _withdraw(self, request: Request | None) -> None:
        """Stops the request of a call that is raising, and leaves `wait` nothing to say of it."""
        if request is not None:
            request.cancel()
            request.finish()
            self._tally.failures.pop(request.file, None)
            if request in self._requests:
                self._requests.remove(request)

    def _end_oldest(self) -> None:
        oldest = self._requests[0]
        if (failure := oldest.finish()) and not oldest.is_cancelled:
            self._tally.failures[oldest.file] = failure
        self._requests.popleft()

    def _retire_requests(self) -> None:
        requests, most = self._requests, min(_MAX_OPEN_REQUESTS, _engines.descriptor_share())
        while requests and (len(requests) >= most or requests[0].has_ended()):
            self._end_oldest()

    def _end_all(self) -> None:
        while self._requests:
            self._end_oldest()

    def _finish_and_report(self) -> int:
        self._end_all()
        tally, error = self._tally, self._tally.error()
        try:
            self._tally = _Tally()
            if error is not None:
                raise error
            return tally.count
        except BaseException as raised:
            if raised is not error:
                self._tally = tally
            raise

    def drain_unless_busy(self) -> None:
        self._guard.run_unless_busy(self._end_all)

    @_exclusive
    def close(self) -> None:
        """Waits for every request, and frees the threads and buffers. The queue stays usable."""
        self._end_all()
        self._engine = None
        self._stagings.clear()
        self._finish_and_report()

    def __del__(self) -> None:
        if self._engine is not None:
            self.close()  # Python prints what this raises, so no failure goes unseen.

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No I/O runs in the block. The next `wait` still counts and reports every request."""
        with self._lock:
            self.drain_unless_busy()
            yield
