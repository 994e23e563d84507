"""The virtual environment of what tests and linters import. None of it goes into the wheel."""

import os
from pathlib import Path

from . import cache, conda

REQUIREMENTS = cache.LOCKS / "development.txt"


def _variables() -> dict[str, str]:
    # DeepSpeed is an sdist, whose setup.py looks for a toolkit unless it is told there is no GPU.
    env = {**os.environ, "DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0"}
    env.pop("PYTHONPATH", None)
    env.pop("PYTHONHOME", None)
    return env


def create_environment(path: Path, *pip_arguments: str | Path) -> Path:
    """Makes a virtual environment of the locked Python in `path`, and returns its interpreter."""
    lock = conda.lock_path("python")
    base = cache.directory("python", lock.read_text(), lambda prefix: conda.unpack(lock, prefix))
    env = _variables()
    python = path / "bin" / "python"
    cache.run([base / "bin" / "python3", "-m", "venv", path], env=env)
    cache.run([python, "-m", "pip", "install", "--use-pep517", *pip_arguments], env=env)
    return python


def development_environment(lock: Path = REQUIREMENTS) -> Path:
    return cache.directory(
        "development",
        lock.read_text() + conda.lock_path("python").read_text(),
        lambda path: create_environment(path, "--requirement", lock),
    )


def deepspeed_release(version: str) -> Path:
    """Returns a directory with that release alone, to go in front of the environment's packages."""

    def fill(path: Path) -> None:
        pip: list[str | Path] = [development_environment() / "bin" / "python", "-m", "pip"]
        # Without isolation, setup.py sees the torch that the release will run on and records it.
        options = ["--no-deps", "--no-build-isolation", "--use-pep517", f"--target={path}"]
        cache.run([*pip, "install", *options, f"deepspeed=={version}"], env=_variables())

    return cache.directory("deepspeed", version + conda.lock_path("python").read_text(), fill)
