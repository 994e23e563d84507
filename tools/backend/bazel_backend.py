"""The PEP 517 backend, through which pip and uv run Bazel."""

import gzip
import io
import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

if sys.version_info < (3, 10):  # noqa: UP036 - installers load this before they ask what it needs.
    sys.exit("opkiln needs Python 3.10 or newer.")

Settings = Mapping[str, str | Sequence[str]] | None

_ROOT = Path(__file__).resolve().parents[2]
_VENDORS = {"gfx": "rocm", "sm": "cuda"}


def _flags(settings: Settings) -> list[str]:
    if not settings:
        return [f"--config={vendor}" for vendor in _VENDORS.values()]
    flags = []
    for name, values in settings.items():
        if name not in _VENDORS:
            sys.exit(f"opkiln takes `-C gfx=...` and `-C sm=...`, not `-C {name}`.")
        flags.append(f"--config={_VENDORS[name]}")
        flags += [f"--{name}={each}" for each in ([values] if isinstance(values, str) else values)]
    return flags


def _cache() -> Path:
    """There toolchains are hard links. In /tmp they might be gigabytes of memory."""
    root: Path = runpy.run_path(str(_ROOT / "toolchains/packages/cache.py"))["root"]()
    root.mkdir(parents=True, exist_ok=True)
    return root


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    # Installers build in a new folder each time. For each, Bazel would leave a server and
    # gigabytes behind; this way only its disk cache remains.
    with tempfile.TemporaryDirectory(prefix="install-", dir=_cache()) as scratch:
        bazel = [sys.executable, "-E", str(_ROOT / "tools/bazel"), "--batch"]
        build = [f"--output_base={scratch}/out", "build", f"--symlink_prefix={scratch}/bazel-"]
        command = [*bazel, *build, *_flags(config_settings), "//:wheel"]
        if subprocess.run(command, cwd=_ROOT, check=False).returncode != 0:
            sys.exit("Bazel could not build opkiln. Its errors are above.")
        (wheel,) = Path(scratch).glob("bazel-bin/wheel/*.whl")
        shutil.copyfile(wheel, Path(wheel_directory, wheel.name))
        return wheel.name


def _source_names() -> list[str]:
    """What git tracks or, in an unpacked sdist, what it came with."""
    if (_ROOT / "SOURCES.txt").exists():
        return (_ROOT / "SOURCES.txt").read_text("utf-8").splitlines()
    if not (_ROOT / ".git").exists():
        sys.exit("An sdist of opkiln is made from a git clone, or from another sdist.")
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=_ROOT, text=True).split("\0")
    return [name for name in names if (_ROOT / name).is_file()]


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    (version,) = re.findall(r'^    version = "(.*)"', (_ROOT / "MODULE.bazel").read_text(), re.M)
    names = _source_names()
    header = f"Metadata-Version: 2.1\nName: opkiln\nVersion: {version}\nRequires-Python: >=3.10\n"
    files = {name: (_ROOT / name).read_bytes() for name in names}
    files["SOURCES.txt"] = "".join(f"{name}\n" for name in names).encode()
    files["PKG-INFO"] = f"{header}Description-Content-Type: text/markdown\n\n".encode()
    files["PKG-INFO"] += files["README.md"]

    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(f"opkiln-{version}/{name}")  # With no owner and no date.
            entry.size = len(content)
            entry.mode = 0o755 if os.access(_ROOT / name, os.X_OK) else 0o644
            tar.addfile(entry, io.BytesIO(content))
    sdist = Path(sdist_directory, f"opkiln-{version}.tar.gz")
    sdist.write_bytes(gzip.compress(archive.getvalue(), mtime=0))
    return sdist.name
