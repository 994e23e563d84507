"""Runs fio, whose speed is taken as the drive's limit."""

import json
import shutil
import subprocess
from pathlib import Path

from opkiln.offload._engines import EngineConfig


class Failure(RuntimeError):
    """fio is not installed, or cannot run here."""


def _run(*arguments: str, folder: Path | None = None) -> str:
    if (program := shutil.which("fio")) is None:
        raise Failure("fio is not installed")
    done = subprocess.run(
        [Path(program).absolute(), *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        raise Failure(f"fio failed ({done.stderr.strip().partition(chr(10))[0]})")
    return done.stdout


def version() -> str:
    return _run("--version").strip()


def seconds(path: Path, size: int, config: EngineConfig, engine: str, *, writes: bool) -> float:
    """Returns one transfer's time by fio's own clock, which leaves out its start-up."""
    verb = "write" if writes else "read"
    options = {
        "name": "peer",
        # fio splits a path at each colon, so it runs in the folder and gets only the name.
        "filename": path.name,
        "rw": verb,
        "size": size,
        "bs": min(config.block_bytes, size),
        "iodepth": config.queue_depth * config.threads,
        "ioengine": engine,
        "direct": 1,
        "output-format": "json",
    }
    text = _run(*(f"--{name}={value}" for name, value in options.items()), folder=path.parent)
    (job,) = json.loads(text[text.index("{") :])["jobs"]
    return size / float(job[verb]["bw_bytes"])
