"""An environment with the wheel as pip installs it."""

import os
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path

from tests.support import processes, wheels

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).parent / "scripts"


def environment(path: Path) -> Callable[..., str]:
    """Returns what runs its interpreter, given arguments and variables, and gives the output."""
    wheels.install(path)

    def run(*arguments: object, in_front: Path = ROOT, **env: str) -> str:
        common = {
            "PYTHONPATH": f"{in_front}:{ROOT}:{processes.runfile('*pypi/site-packages')}",
            "DS_ACCELERATOR": "cpu",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        child = subprocess.run(
            [path / "bin" / "python", *map(str, arguments)],
            env=os.environ | common | env,
            capture_output=True,
            text=True,
            check=False,
        )
        assert child.returncode == 0, child.stdout + child.stderr
        return child.stdout

    return run


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
