"""Clones of the working tree, each with its own Bazel, and the cache server between them."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
NARROW = ["--config=rocm", "--gfx=gfx1100", "--config=cuda", "--sm=90"]
WHOLE = ["--config=rocm", "--config=cuda"]
NO_DISK_CACHE = "--disk_cache="


def run(*command, check=True, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert not check or result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result


def snapshot(path):
    """Makes a repository of the working tree, so that uncommitted work is tested too."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, path / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "--all"], ["commit", "--message=Snapshot"]):
        run(*git, *arguments, cwd=path)
    return path


class Spawn(NamedTuple):
    """An entry of Bazel's execution log."""

    mnemonic: str
    runner: str
    was_cached: bool
    output: str


def _read_log(path):
    text, position, decoder = path.read_text(), 0, json.JSONDecoder()
    while (position := text.find("{", position)) >= 0:
        entry, position = decoder.raw_decode(text, position)
        output = max(entry["listedOutputs"]).partition("/bin/")[2]
        yield Spawn(entry["mnemonic"], entry["runner"], entry["cacheHit"], output)


def compiled(spawns):
    return {each.output for each in spawns if "Compile" in each.mnemonic and not each.was_cached}


class Checkout(contextlib.AbstractContextManager):
    def __init__(self, source, folder, *, name="clone", umask=-1):
        self.folder, self.path, self.umask = folder, folder / name, umask
        self.env = dict(os.environ)
        self.startup = [f"--output_base={folder / 'out'}"]
        run("git", "clone", source, self.path, umask=umask)

    def __exit__(self, *exception):
        self.bazel("shutdown")
        run("chmod", "-R", "u+w", *self.folder.glob("out/execroot"), self.path)
        shutil.rmtree(self.folder)  # Gigabytes, which pytest would keep for three runs.

    def bazel(self, *arguments, within=".", through=(), check=True):
        command = [*through, self.path / "tools/bazel", *self.startup, *arguments]
        return run(*command, cwd=self.path / within, env=self.env, umask=self.umask, check=check)

    def logged(self, *arguments):
        """Returns all that Bazel ran, or took from a cache."""
        log = self.folder / "log.json"
        self.bazel(*arguments, f"--execution_log_json_file={log}", "--noexecution_log_sort")
        return list(_read_log(log))

    def wheel(self):
        (path,) = self.path.glob("bazel-bin/wheel/*.whl")
        return path

    def append(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with open(self.path / name, "a") as file:
            file.write(text)


class CacheServer(contextlib.AbstractContextManager):
    def __init__(self, directory, *flags):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [ROOT / "tools/cache_server", f"--port={port}", f"--directory={directory}"]
        self.directory = directory
        self._process = subprocess.Popen([sys.executable, *command, *flags], stdout=subprocess.PIPE)
        self.bazelrc = self._process.stdout.readline().decode()
        assert self.bazelrc, "tools/cache_server did not start"

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.directory)

    def stop(self):
        self._process.terminate()
        self._process.stdout.close()
        assert self._process.wait(60) == 0
