"""The wheel under test, and a way to make any package look like a narrower wheel."""

import os
import subprocess
import sys
import venv
from pathlib import Path

from opkiln import _code_objects


def path():
    """Returns the wheel of a `host_test` that has asked for one."""
    (wheel,) = Path(os.environ["OPKILN_TEST_WHEEL"]).absolute().glob("*.whl")
    return wheel


def install(folder):
    """Makes a virtual environment in `folder`, and has pip install that wheel there."""
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", f"--python={folder}", "install", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--ignore-installed", path()], check=True)


def narrow_to(monkeypatch, *architectures):
    families = _code_objects.manifest().families
    for family, built in families.items():
        monkeypatch.setitem(families, family, {name: built[name] for name in architectures})
