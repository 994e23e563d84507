"""Sees every queue through a fork and through the interpreter's exit."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import threading
import weakref
from typing import Protocol


class _Queue(Protocol):
    def close(self) -> None: ...
    def paused(self) -> contextlib.AbstractContextManager[None]: ...
    def start_afresh(self) -> None: ...


_queues: weakref.WeakSet[_Queue] = weakref.WeakSet()
_changing = threading.RLock()
_during_fork = contextlib.ExitStack()


def watch(queue: _Queue) -> None:
    with _changing:
        _queues.add(queue)


def _pause() -> None:
    """A direct read that is under way at a fork could land in the child's copy of its page."""
    _during_fork.enter_context(_changing)
    for queue in list(_queues):
        _during_fork.enter_context(queue.paused())


def _resume_in_child() -> None:
    _during_fork.close()
    for queue in list(_queues):
        queue.start_afresh()


@atexit.register
def _close() -> None:
    with contextlib.ExitStack() as closing:
        for queue in list(_queues):
            closing.callback(queue.close)


@functools.cache
def close_when_worker_ends(process: int) -> None:
    """A process that multiprocessing has forked leaves without running `atexit`."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _close, exitpriority=0)


def _resume_in_parent() -> None:
    _during_fork.pop_all().close()  # The next thread to fork may come in before this has returned.


os.register_at_fork(
    before=_pause, after_in_parent=_resume_in_parent, after_in_child=_resume_in_child
)
