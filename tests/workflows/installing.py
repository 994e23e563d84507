"""An environment in which opkiln is installed, so that its .pth file starts the hook."""

import os
import subprocess
import venv
from collections.abc import Callable
from pathlib import Path

from tests.support import processes, wheels
from tests.support.processes import ROOT

SCRIPTS = Path(__file__).parent / "scripts"
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}


def _link(path: Path) -> None:
    """Makes an environment with the parts that the test uses, as an editable install would."""
    venv.create(path, symlinks=True)
    (packages,) = path.glob("lib/python3.*/site-packages")
    (packages / "parts.pth").write_text(f"import site; site.addsitedir({str(ROOT / 'python')!r})\n")


def environment(path: Path) -> Callable[..., str]:
    """Returns what runs its interpreter, given arguments and variables, and gives the output."""
    if "OPKILN_TEST_WHEEL" in os.environ:
        wheels.install(path)
    else:
        _link(path)

    def run(*arguments: object, in_front: Path = ROOT, **env: str) -> str:
        common = {
            "PYTHONPATH": f"{in_front}:{processes.path_without_opkiln()}",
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
