"""An environment in which opkiln is installed, so that its .pth file starts the hook."""

import os
import socket
import subprocess
import venv
from collections.abc import Callable
from pathlib import Path

from tests.support import processes, wheels

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).parent / "scripts"
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}


def _link(path: Path) -> None:
    """Makes an environment with the parts that the test uses, as an editable install would."""
    venv.create(path, symlinks=True)
    (packages,) = path.glob("lib/python3.*/site-packages")
    (packages / "parts.pth").write_text(
        f"import site; site.addsitedir({str(ROOT / 'python')!r})\n"
        # Walking torch's objects for garbage would take a quarter of each process's time.
        "import atexit, gc; gc.set_threshold(100_000); atexit.register(gc.freeze)\n"
    )


def environment(path: Path) -> Callable[..., str]:
    """Returns what runs its interpreter, given arguments and variables, and gives the output."""
    if "OPKILN_TEST_WHEEL" in os.environ:
        wheels.install(path)
    else:
        _link(path)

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
