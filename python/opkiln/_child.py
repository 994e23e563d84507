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

Tell = Callable[..., None]  # Sends its keyword arguments to the parent.

# The child finds the parent's modules, and not those of whichever folder it is started in.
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
    told: dict[str, Any]  # For each keyword, the last value that it sent.
    failure: str | None  # How it ended, unless it returned.


def is_timeout(failure: str) -> bool:
    return failure.startswith(_NO_ANSWER)


def describe(error: BaseException) -> str:
    first_line, *_ = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {first_line}"[:_LONGEST_MESSAGE]


def serve(channel: str, function: str, *arguments: str) -> None:
    """The child's side."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # With torch loaded, a core takes gigabytes.
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def tell(**values: object) -> None:
        os.write(int(channel), f"{json.dumps(values)}\n".encode())

    module, _, name = function.partition(":")
    try:
        getattr(importlib.import_module(module), name)(tell, *arguments)
        tell(_failure=None)
    except Exception as error:
        tell(_failure=describe(error))
    os._exit(0)  # A runtime that is in trouble may well hang on its way out.


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def kill_all() -> None:
    """Each has a process group of its own, which Ctrl-C does not reach."""
    for group in list(_running):
        _kill(group)


def _file_in_memory() -> IO[bytes]:
    """Unlike a pipe, it never fills up and never waits for a grandchild to let go of it."""
    return open(_libc.memfd_create(b"opkiln", 0), "w+b")  # conda's Python lacks os.memfd_create.


def _lines(file: IO[bytes]) -> list[str]:
    file.seek(0)
    return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]


def run(
    function: str, *arguments: str, seconds: float, env: Mapping[str, str] | None = None
) -> Outcome:
    """Calls `module:name` with a `Tell` and the arguments. What it told before a crash is kept."""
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
                child.wait(1)  # Stuck in a driver, it cannot die.

        told: dict[str, Any] = {}
        for line in _lines(channel):
            with contextlib.suppress(ValueError):  # The last may have been cut short.
                told |= json.loads(line)
    return Outcome(told, told.pop("_failure", ending))
