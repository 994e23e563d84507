"""Runs a function in a new interpreter, where a crash or a hang costs only its own results."""

import contextlib
import ctypes
import importlib
import json
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

Tell = Callable[..., None]  # A Tell sends its keyword arguments to the parent, as JSON.

# The child takes the parent's `sys.path`, so the working directory cannot shadow a module.
_START = (
    "import sys; sys.path[:] = sys.argv[1].split('\\n'); "
    "import opkiln._child; opkiln._child.serve(*sys.argv[2:])"
)
_PR_SET_PDEATHSIG = 1
_LONGEST_MESSAGE = 4000
_NO_ANSWER = "gave no answer"
_libc = ctypes.CDLL(None)
_running: set[int] = set()


class Outcome(NamedTuple):
    told: dict[str, Any]  # The last value that the child sent for each keyword.
    failure: str | None  # How the child ended, or None if the function returned.


def is_timeout(failure: str) -> bool:
    return failure.startswith(_NO_ANSWER)


def describe(error: BaseException) -> str:
    first_line, *_ = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {first_line}"[:_LONGEST_MESSAGE]


def serve(channel: str, function: str, *arguments: str) -> None:
    """Runs in the child: calls the function, and writes its messages to `channel`."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump with torch takes gigabytes.
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def tell(**values: object) -> None:
        os.write(int(channel), f"{json.dumps(values)}\n".encode())

    module, _, name = function.partition(":")
    try:
        getattr(importlib.import_module(module), name)(tell, *arguments)
        tell(_failure=None)
    except Exception as error:
        tell(_failure=describe(error))
    os._exit(0)  # A GPU runtime that has failed may hang in its exit handlers.


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def kill_all() -> None:
    """Kills the running children. Ctrl-C does not reach them, as each has its own process group."""
    for group in list(_running):
        _kill(group)


def _file_in_memory() -> IO[bytes]:
    """Returns a memfd. Unlike a pipe, it never fills up, nor waits for a grandchild to close it."""
    return open(_libc.memfd_create(b"opkiln", 0), "w+b")  # conda's Python lacks os.memfd_create.


def _lines(file: IO[bytes]) -> list[str]:
    file.seek(0)
    return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]


def run(
    function: str, *arguments: str, seconds: float, env: Mapping[str, str] | None = None
) -> Outcome:
    """Calls `function`, written `module:name`, in a child process, with a `Tell` and the arguments.

    The child is killed after `seconds`. Whatever it sent before a crash or a timeout is kept.
    """
    with _file_in_memory() as channel, _file_in_memory() as log:
        start = [sys.executable, "-c", _START, "\n".join(sys.path), str(channel.fileno())]
        child = subprocess.Popen(
            [*start, function, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            pass_fds=[channel.fileno()],
            env=env,
            start_new_session=True,
        )
        _running.add(child.pid)
        try:
            status = child.wait(seconds)
            ending = f"exited with status {status}"
            if status < 0:
                ending = f"was killed by signal {-status} ({signal.strsignal(-status)})"
            ending = ": ".join(
                [ending, *(line.strip()[:_LONGEST_MESSAGE] for line in _lines(log)[-1:])]
            )
        except subprocess.TimeoutExpired:
            ending = f"{_NO_ANSWER} in {seconds:g} s"
        finally:
            _kill(child.pid)
            _running.discard(child.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)  # A process that is stuck in a driver cannot be killed.

        told: dict[str, Any] = {}
        for line in _lines(channel):
            with contextlib.suppress(ValueError):  # A crash may have cut the last line short.
                told |= json.loads(line)
    return Outcome(told, told.pop("_failure", ending))
