"""What remote execution needs beside BuildGrid: its database, and a BuildBox worker."""

import os
import shlex
import tempfile
from pathlib import Path

from toolchains.packages import cache, conda, debian
from tools.remote.processes import Servers


def start_database(servers: Servers, scratch: Path) -> str:
    """Returns its address. It listens on no port, and holds nothing worth keeping."""
    programs = conda.install("postgresql") / "bin"
    # PostgreSQL refuses to run as root. In a user namespace, root is called nobody.
    user = ["unshare", "--user"] if os.geteuid() == 0 else []
    data = scratch / "database"
    cache.run([*user, programs / "initdb", "--no-locale", "--encoding=UTF8", "-U", "grid", data])
    options = ["-D", str(data), "-k", str(scratch), "--listen_addresses=", "--port=5432", "-F"]
    socket = scratch / ".s.PGSQL.5432"
    servers.start("postgresql", [*user, programs / "postgres", *options], listens_at=socket)
    return f"postgresql://grid@/postgres?host={scratch}"


def _buildbox() -> Path:
    """BuildBox needs Debian's newest libraries, so each program starts through their loader."""
    mirror = debian.mirror()
    if mirror is None:
        raise cache.FetchError(f"The worker comes from Debian: {debian.HOW_TO_GET_A_MIRROR}.")

    def fill(path: Path) -> None:
        with tempfile.TemporaryDirectory(dir=path) as scratch:
            unpacked = debian.unpack(mirror, ["buildbox"], Path(scratch), with_dependencies=True)
            root = unpacked.rename(path / "root")
        libraries = root / "usr/lib/x86_64-linux-gnu"
        loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
        for name in ("buildbox-casd", "buildbox-run-hosttools", "buildbox-worker"):
            command = shlex.join(map(str, [*loader, root / "usr/bin" / name]))
            (path / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (path / name).chmod(0o755)

    return cache.directory("buildbox", "buildbox", fill)


def start_worker(servers: Servers, directory: Path, scratch: Path, port: int) -> None:
    programs, grid, socket = _buildbox(), f"http://127.0.0.1:{port}", scratch / "files.socket"
    files = [f"--cas-remote={grid}", f"--bind=unix:{socket}", "--quota-high=5G"]
    servers.start(
        "casd", [programs / "buildbox-casd", *files, directory / "worker"], listens_at=socket
    )
    worker = [
        f"--bots-remote={grid}",
        f"--cas-remote=unix:{socket}",
        f"--buildbox-run={programs / 'buildbox-run-hosttools'}",
        f"--concurrent-jobs={len(os.sched_getaffinity(0))}",
        "--platform=OSFamily=linux",
        "--platform=ISA=x86-64",
    ]
    servers.start("worker", [programs / "buildbox-worker", *worker], listens_at=None)
