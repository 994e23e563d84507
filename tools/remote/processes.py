"""Servers that live and die together."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

_START_SECONDS = 120
_PR_SET_PDEATHSIG = 1


class ServerError(Exception):
    """A server would not start, or has stopped."""


class Servers(contextlib.ExitStack):
    """Leaving the `with` block stops them, last first. Each logs to a file in `directory`."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start(
        self, name: str, command: Sequence[str | Path], *, listens_at: int | Path | None
    ) -> None:
        """Returns once it answers at that loopback port or Unix socket."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        with open(self._directory / f"{name}.log", "wb") as log:
            # In a session of its own, or Ctrl-C would stop them all at once and out of order.
            process = subprocess.Popen(
                command,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
                preexec_fn=_end_with_parent,
            )
        self._running[name] = process
        self.callback(_stop, process)
        deadline = time.monotonic() + _START_SECONDS
        while listens_at is not None and not answers(listens_at):
            self.check()
            if time.monotonic() > deadline:
                raise ServerError(f"{name} did not start in {_START_SECONDS} s.")
            time.sleep(0.1)

    def check(self) -> None:
        for name, process in self._running.items():
            if process.poll() is not None:
                log = (self._directory / f"{name}.log").read_text(errors="replace")
                raise ServerError(f"{name} has stopped. Its log ends:\n{log[-2000:]}")


def answers(address: int | Path) -> bool:
    is_port = isinstance(address, int)
    with socket.socket(socket.AF_INET if is_port else socket.AF_UNIX) as probe:
        return probe.connect_ex(("127.0.0.1", address) if is_port else str(address)) == 0


def _end_with_parent() -> None:
    """Even one that is killed must leave no server behind that asks for no credentials."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
