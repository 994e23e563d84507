"""New virtual environments, and what pip and uv put in them."""

import json
import sys
from pathlib import Path

from tests.builds.checkouts import run
from toolchains.packages import pypi

TOOLS = Path(sys.executable).parent
DESCRIBE = """
import json, opkiln._code_objects, opkiln._native, sys
manifest = opkiln._code_objects.manifest()
assert opkiln._native.__file__.startswith(sys.prefix)
opkiln._native.cpu_kernel("baseline", "adam_float32")
print(json.dumps([manifest.version, sorted(manifest.families["adam"])]))
"""


class Environment:
    """A new one, with no pip of its own."""

    def __init__(self, folder, python="python_311"):
        self.folder, self.python = folder, folder / "venv/bin/python"
        run(pypi.interpreter(python), "-m", "venv", "--without-pip", folder / "venv")

    def manage(self, installer, verb, *arguments, cwd=None, check=True):
        python = f"--python={self.python}"
        command = {
            "pip": [sys.executable, "-m", "pip", python, "--no-cache-dir", verb],
            "uv": [TOOLS / "uv", "--no-cache", "pip", verb, python],
        }[installer]
        return run(*command, *arguments, cwd=cwd or self.folder, check=check)

    def opkiln(self):
        """Returns its version and its architectures."""
        return json.loads(run(self.python, "-c", DESCRIBE, cwd=self.folder).stdout)

    def files(self):
        return {
            path: path.read_bytes()
            for path in (self.folder / "venv").rglob("*")
            if path.is_file() and "__pycache__" not in path.parts
        }
