"""The user-mode emulator under which tests pose as older CPUs."""

import re
import shutil
import tempfile
from pathlib import Path

from . import cache, debian

NAME = "qemu-x86_64"
_PACKAGE = "qemu-user"  # Linked statically, so it runs whatever libraries this machine has.
_FIRST_WITH_AVX2 = (7, 2)


def _from_debian(mirror: str) -> Path:
    def fill(path: Path) -> None:
        with tempfile.TemporaryDirectory(dir=path) as scratch:
            root = debian.unpack(mirror, [_PACKAGE], Path(scratch))
            (root / "usr" / "bin" / NAME).rename(path / NAME)

    return cache.directory("qemu", _PACKAGE, fill) / NAME


def _has_avx2(program: str) -> bool:
    found = re.search(r"version (\d+)\.(\d+)", cache.run([program, "--version"]))
    return found is not None and tuple(map(int, found.groups())) >= _FIRST_WITH_AVX2


def emulator() -> Path:
    if mirror := debian.mirror():
        return _from_debian(mirror)
    for name in (f"{NAME}-static", NAME):
        if (program := shutil.which(name)) and _has_avx2(program):
            return Path(program).resolve()
    oldest = ".".join(map(str, _FIRST_WITH_AVX2))
    raise cache.FetchError(
        f"The tests of older CPUs need {NAME}, and this machine has no Debian mirror to take it "
        f"from. Put version {oldest} or newer on PATH, or {debian.HOW_TO_GET_A_MIRROR}."
    )
