"""Takes packages from Debian with apt, without root, for what conda-forge does not have."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from . import cache

_SUITE = "forky"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"

HOW_TO_GET_A_MIRROR = "install apt and debian-archive-keyring and set OPKILN_DEBIAN_MIRROR"


def mirror() -> str | None:
    if not (shutil.which("apt-get") and os.path.exists(_KEYRING)):
        return None
    if chosen := os.environ.get("OPKILN_DEBIAN_MIRROR"):
        return chosen
    listed = cache.run(
        ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(COMPONENT)"]
    )
    for line in listed.splitlines():
        uri, _, component = line.partition(" ")
        if uri.rstrip("/").endswith("/debian") and component == "main":
            return uri
    return None


def unpack(
    uri: str, packages: Iterable[str], scratch: Path, *, with_dependencies: bool = False
) -> Path:
    """Returns the directory under `scratch` that holds the packages' files.

    apt gets private state, so that it checks signatures and leaves the system alone.
    """
    for name in ("lists/partial", "archives/partial", "empty"):
        (scratch / name).mkdir(parents=True)
    (scratch / "status").touch()
    (scratch / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {uri} {_SUITE} main\n")
    apt = [
        "apt-get",
        f"-oDir::Etc::SourceList={scratch}/sources.list",
        f"-oDir::Etc::SourceParts={scratch}/empty",
        f"-oDir::State::Lists={scratch}/lists",
        f"-oDir::State::Status={scratch}/status",
        f"-oDir::Cache={scratch}",
    ]
    cache.run([*apt, "update", "--error-on=any"])
    closure = ["install", "--download-only", "--no-install-recommends", "--yes"]
    cache.run([*apt, *(closure if with_dependencies else ["download"]), *packages], cwd=scratch)
    for package in scratch.rglob("*.deb"):
        cache.run(["dpkg", "--extract", package, scratch / "root"])
    return scratch / "root"
