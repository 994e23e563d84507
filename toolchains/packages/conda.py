"""Downloads, checks and lays out conda-forge packages named by a lock file."""

import asyncio
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

from . import cache

_ATTEMPTS = 3


class Package(NamedTuple):
    """One line of a lock file."""

    subdir: str
    file_name: str  # name-version-build, and the archive's extension
    sha256: str


def lock_path(environment: str) -> Path:
    return cache.LOCKS / f"{environment}.lock"


def read_lock(lock: Path) -> list[Package]:
    lines = lock.read_text().splitlines()
    return [Package(*line.split()) for line in lines if line and not line.startswith("#")]


def channel() -> str:
    return os.environ.get("OPKILN_CONDA_CHANNEL") or "conda-forge"


@functools.cache
def rattler() -> Any:
    """Returns the conda client, which pip installs into the cache on first use."""
    requirements = cache.LOCKS / "conda_client.txt"
    # PYTHONPATH is ignored unless pip itself comes from there, as it may within pip's own builds.
    ignore = ["-E"] if sys.flags.ignore_environment and importlib.util.find_spec("pip") else []
    pip = [sys.executable, *ignore, "-m", "pip", "install", "--require-hashes", "--no-deps"]
    site = cache.directory(
        "conda-client",
        requirements.read_text(),
        lambda path: cache.run([*pip, "--no-user", "--target", path, "-r", requirements]),
    )
    sys.path.insert(0, str(site))
    importlib.import_module("rattler.package_streaming")
    return importlib.import_module("rattler")


def _download(package: Package, target: Path) -> None:
    client = rattler()
    base_url = client.Channel(channel()).base_url.rstrip("/")
    url = f"{base_url}/{package.subdir}/{package.file_name}"
    try:
        asyncio.run(
            client.package_streaming.download_to_path(client.Client.default_client(), url, target)
        )
    except Exception as error:
        raise cache.FetchError(f"could not download {package.file_name}: {error}") from error
    found = hashlib.sha256(target.read_bytes()).hexdigest()
    if found != package.sha256:
        raise cache.FetchError(
            f"{package.file_name} has SHA-256 {found}, but its lock says {package.sha256}"
        )


def _archive(package: Package) -> Path:
    def fill(path: Path) -> None:
        for _ in range(_ATTEMPTS - 1):  # A download cut short may show only in its hash.
            with contextlib.suppress(cache.FetchError):
                return _download(package, path / package.file_name)
        return _download(package, path / package.file_name)

    return cache.directory("archives/conda", package.sha256, fill) / package.file_name


def _contents(package: Package) -> Path:
    def extract(path: Path) -> None:
        rattler().package_streaming.extract(_archive(package), path / "files")
        info = path / "files" / "info"
        if (info / "licenses").is_dir():  # The wheel carries some of these.
            name = package.file_name.rsplit("-", 2)[0]
            shutil.copytree(info / "licenses", path / "files" / "licenses" / name)
        shutil.rmtree(info)

    return cache.directory("extracted/conda", package.sha256, extract) / "files"


def _link_tree(source: Path, destination: Path) -> None:
    destination.mkdir(exist_ok=True)
    for entry in source.iterdir():
        target = destination / entry.name
        if entry.is_dir() and not entry.is_symlink():
            _link_tree(entry, target)
        elif not os.path.lexists(target):
            try:
                os.link(entry, target, follow_symlinks=False)
            except OSError:  # Another file system, or one without hard links.
                shutil.copy2(entry, target, follow_symlinks=False)


def unpack(lock: Path, destination: Path) -> None:
    """Lays out the packages byte for byte.

    An ordinary install writes its own path into many files, which would give each machine
    different cache keys for the same compile.
    """
    for package in read_lock(lock):
        _link_tree(_contents(package), destination)


def install(environment: str) -> Path:
    """Returns the prefix of an ordinary install, for programs that run outside Bazel's actions."""
    lock = lock_path(environment)

    async def install_into(prefix: Path, archives: list[Path]) -> None:
        client = rattler()
        records = [await client.RepoDataRecord.from_package_archive(path) for path in archives]
        await client.install(records, prefix, cache_dir=prefix / ".packages", show_progress=False)
        shutil.rmtree(prefix / ".packages")

    def fill(prefix: Path) -> None:
        print(f"Installing {environment} in {prefix}", file=sys.stderr)
        asyncio.run(install_into(prefix, [_archive(package) for package in read_lock(lock)]))

    return cache.directory(environment, lock.read_text(), fill)
