"""Finds the wheel's compiled kernels for a GPU, and verifies their bytes.

A code object (an `.hsaco` or a `.cubin`) holds one kernel family, compiled for one architecture.
"""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

_DIRECTORY = Path(__file__).parent / "_code"


class NoCodeError(RuntimeError):
    """This wheel has no kernel that the GPU will load. Nothing has been changed."""


class Architecture(NamedTuple):
    vendor: str
    flag: str  # The Bazel flag that selects the architecture: `gfx` or `sm`.
    wave_size: int
    capabilities: list[str]
    cards: str


class CodeObject(NamedTuple):
    path: str
    sha256: str


class Manifest(NamedTuple):
    version: str
    architectures: dict[str, Architecture]  # Every buildable one, even if this wheel lacks it.
    families: dict[str, dict[str, CodeObject]]  # Keyed by family, then by architecture.


@functools.cache
def manifest() -> Manifest:
    path = _DIRECTORY / "manifest.json"
    try:
        return _parse(json.loads(path.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise _damaged(path) from error


def _parse(content: dict[str, Any]) -> Manifest:
    return Manifest(
        content["version"],
        {name: Architecture(**row) for name, row in content["architectures"].items()},
        {
            family: {name: CodeObject(**entry) for name, entry in built.items()}
            for family, built in content["families"].items()
        },
    )


def _damaged(path: Path) -> NoCodeError:
    return NoCodeError(f"{path} is missing or damaged. Reinstall opkiln.")


def runnable_on(gpu: str) -> list[str]:
    """Returns the architectures whose code the GPU runs, best first."""
    candidates = [gpu]
    # A cubin also runs on later minor versions of the same major version.
    if gpu.startswith("sm_"):
        major, minor = gpu[:-1], int(gpu[-1])
        candidates = [f"{major}{earlier}" for earlier in range(minor, -1, -1)]
    return [name for name in candidates if name in manifest().architectures]


def build_command(gpus: Sequence[str]) -> str:
    """Returns the command that builds a wheel for the GPUs.

    They must be of one vendor, and opkiln must support at least one of them.
    """
    names = sorted({name for gpu in gpus for name in runnable_on(gpu)[:1]})
    row = manifest().architectures[names[0]]
    values = ",".join(name.removeprefix("sm_") for name in names)
    return f"tools/bazel build //:wheel --config={row.vendor} --{row.flag}={values}"


def select(family: str, gpu: str) -> CodeObject:
    """Returns the family's best code object for the GPU, or raises NoCodeError with the fix."""
    architecture = best_built(family, gpu)
    return manifest().families[family][architecture]


def best_built(family: str, gpu: str) -> str:
    """Returns the architecture of the code object that `select` gives."""
    built = manifest().families.get(family, {})
    candidates = runnable_on(gpu)
    for name in candidates:
        if name in built:
            return name

    problem = f"opkiln {manifest().version} has no {family} kernels for {gpu}"
    if not candidates:
        raise NoCodeError(f"{problem}, and cannot be built for that architecture.")
    raise NoCodeError(f"{problem}. Build a wheel that has them with `{build_command([gpu])}`.")


def read(code: CodeObject) -> bytes:
    """Returns the verified image. Drivers trust its header, so a truncated one would crash them."""
    path = _DIRECTORY / code.path
    try:
        image = path.read_bytes()
    except OSError as error:
        raise _damaged(path) from error
    if hashlib.sha256(image).hexdigest() != code.sha256:
        raise _damaged(path)
    return image
