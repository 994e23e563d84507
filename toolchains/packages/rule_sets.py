"""Chooses where Bazel's rule sets come from: its registry or, out of reach of that, Debian."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import cache, debian

_WHEEL_WRITER = Path(__file__).resolve().parents[2] / "tools" / "wheel" / "wheelmaker.py"


class _DebianModule(NamedTuple):
    package: str  # Debian keeps only its newest revision, so that part of the version is open.
    directory: str
    declarations: str = ""


def _depends_on(*names: str) -> str:
    return "".join(f'bazel_dep(name = "{name}", version = "0")\n' for name in names)


# Each module's own MODULE.bazel names many more, which nothing here loads.
_DEBIAN_MODULES = {
    "bazel_skylib": _DebianModule(
        "bazel-skylib=1.*",
        "tools/skylib",
        _depends_on("platforms", "rules_license")
        + 'register_toolchains("//toolchains/unittest:bash_toolchain")\n',
    ),
    "platforms": _DebianModule(
        "bazel-platforms=0.0.10-*",
        "tools/platforms",
        _depends_on("rules_license")
        + 'host = use_extension("//host:extension.bzl", "host_platform")\n'
        + 'use_repo(host, "host_platform")\n',
    ),
    "rules_cc": _DebianModule(
        "bazel-rules-cc=0.0.11-*", "rules/cc", _depends_on("bazel_skylib", "platforms")
    ),
    "rules_java": _DebianModule(
        "bazel-rules-java=7.*", "rules/java", _depends_on("bazel_skylib", "platforms", "rules_cc")
    ),
    "rules_license": _DebianModule("bazel-rules-license=0.0.*", "rules/license"),
    "rules_python": _DebianModule(
        "bazel-rules-python=0.22.1-*", "rules/python", _depends_on("bazel_skylib", "platforms")
    ),
}

# Bazel's built-in module names these, and this build loads none of them.
_EMPTY_MODULES = {
    "apple_support": "",
    "buildozer": "",
    "protobuf": "",
    "rules_proto": "",
    "zlib": "",
}

_WHEEL_WRITER_TARGET = """\
load("//python:defs.bzl", "py_binary")

py_binary(name = "wheelmaker", srcs = ["wheelmaker.py"], visibility = ["//visibility:public"])
"""


def _registry_failure(bazel: Sequence[str], env: Mapping[str, str], scratch: Path) -> str | None:
    """Asks Bazel itself, so that the user's own --registry and proxy settings count."""
    (scratch / "MODULE.bazel").write_text('bazel_dep(name = "platforms", version = "0.0.10")\n')
    command = [*bazel, "--batch", f"--output_base={scratch}/out", "mod", "dump_repo_mapping", ""]
    try:
        probe = subprocess.run(
            command, cwd=scratch, env=env, capture_output=True, timeout=120, check=False
        )
    except subprocess.TimeoutExpired:
        return "It gave no answer in two minutes."
    return probe.stderr.decode(errors="replace").strip()[-1000:] if probe.returncode else None


def _unpack_debian_modules(scratch: Path, failure: str) -> Path:
    mirror = debian.mirror()
    if mirror is None:
        raise cache.FetchError(
            "Bazel's registry does not answer, and this machine has no Debian mirror to take the "
            "rule sets from. Put `common --registry=<a mirror>` in ~/.bazelrc, or "
            f"{debian.HOW_TO_GET_A_MIRROR}.\n{failure}"
        )
    packages = [each.package for each in _DEBIAN_MODULES.values()]
    return debian.unpack(mirror, packages, scratch) / "usr" / "share" / "bazel"


def _write_overrides(path: Path, scratch: Path, failure: str) -> list[str]:
    unpacked = _unpack_debian_modules(scratch, failure)
    declarations = dict(_EMPTY_MODULES)
    for name, module in _DEBIAN_MODULES.items():
        (unpacked / module.directory).rename(path / name)
        declarations[name] = module.declarations
    for name, text in declarations.items():
        (path / name).mkdir(exist_ok=True)
        (path / name / "MODULE.bazel").write_text(f'module(name = "{name}")\n{text}')

    # Debian leaves out the program behind py_wheel.
    tools = path / "rules_python" / "tools"
    tools.mkdir()
    shutil.copy(_WHEEL_WRITER, tools)
    (tools / "BUILD.bazel").write_text(_WHEEL_WRITER_TARGET)
    overrides = [f"--override_module={name}={path / name}" for name in declarations]
    return ["--lockfile_mode=off", *overrides]


def bazelrc(bazel: Sequence[str], env: Mapping[str, str]) -> Path:
    """Returns a bazelrc file that makes the rule sets available. The choice is made once."""

    def fill(path: Path) -> None:
        scratch = path / "scratch"
        scratch.mkdir()
        # Sandboxes get an empty /tmp, which would hide a cache that is there.
        options = [f"--sandbox_add_mount_pair={cache.root()}"]
        if (failure := _registry_failure(bazel, env, scratch)) is not None:
            print("Bazel's registry does not answer: using Debian's rule sets", file=sys.stderr)
            options += _write_overrides(path, scratch, failure)
        (path / "bazelrc").write_text("".join(f"common {shlex.quote(o)}\n" for o in options))
        shutil.rmtree(scratch)

    key = "".join(Path(file).read_text() for file in (__file__, debian.__file__, _WHEEL_WRITER))
    return cache.directory("rule-sets", key, fill) / "bazelrc"
