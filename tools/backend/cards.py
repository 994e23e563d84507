"""Finds the architectures of this machine's GPUs, for `-C gfx=auto` and `-C sm=auto`.

pip builds in an environment that has no torch, so there is no runtime to ask.
"""

import os
import re
import runpy
import subprocess
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from opkiln.diagnosis import _system

_TOOLCHAINS = Path(__file__).resolve().parents[2] / "toolchains"


class NoAnswerError(Exception):
    """A vendor's program did not list the cards. The message says why."""


def _ask(*command: str) -> str:
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=60, check=False
        )
    except FileNotFoundError:
        raise NoAnswerError(f"{command[0]} is not on PATH") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswerError(f"{command[0]} gave no answer: {error}") from None
    if answer.returncode != 0:
        said = " ".join((answer.stdout + answer.stderr).split()).rstrip(".")
        raise NoAnswerError(f"{command[0]} failed: {said}")
    return answer.stdout


def _amd_chips() -> list[str]:
    if _system.system().wsl:  # There the GPU does not appear in sysfs.
        chips = re.findall(r"^\s*Name:\s+(gfx\w+)", _ask("rocminfo"), re.MULTILINE)
    else:
        chips = [gpu.chip for gpu in _system.gpus() if gpu.vendor == "rocm" and gpu.chip]
    if not chips:
        raise NoAnswerError("the amdgpu driver lists none")
    # A card that poses as another chip runs that chip's code, for as long as the variable is set.
    overrides = (value for name, value in os.environ.items() if name.startswith(_system.OVERRIDE))
    return chips + [chip for chip in map(_system.chip_of_override, overrides) if chip]


def _nvidia_chips() -> list[str]:
    listed = _ask("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    versions = re.findall(r"^\s*(\d+)\.(\d)\s*$", listed, re.MULTILINE)
    if not versions:
        raise NoAnswerError("nvidia-smi lists none")
    return [f"sm_{major}{minor}" for major, minor in versions]


class Vendor(NamedTuple):
    config: str  # Bazel's --config, and the vendor's folder under toolchains/.
    maker: str
    chips: Callable[[], list[str]]


VENDORS = {"gfx": Vendor("rocm", "AMD", _amd_chips), "sm": Vendor("cuda", "NVIDIA", _nvidia_chips)}


class Table(NamedTuple):
    names: list[str]
    canonical_name: Callable[[str], str]
    unbuildable: dict[str, str]


def table(vendor: Vendor) -> Table:
    """Reads the vendor's table of architectures, whose Starlark is also Python."""
    starlark = {
        "architecture": lambda name, *_, **__: SimpleNamespace(name=name),
        "load": lambda *_: None,
        "struct": SimpleNamespace,
        "visibility": lambda _: None,
    }
    path = _TOOLCHAINS / vendor.config / "architectures.bzl"
    found = runpy.run_path(str(path), starlark)[vendor.config.upper()]
    names = [each.name for each in found.architectures]
    return Table(names, found.canonical_name, found.unbuildable)


def search(flag: str) -> tuple[list[str], str]:
    """Returns the architectures to build for this machine's cards, and a sentence that says so."""
    vendor = VENDORS[flag]
    try:
        chips = list(dict.fromkeys(vendor.chips()))
    except NoAnswerError as error:
        return [], f"`-C {flag}=auto` found no {vendor.maker} card, as {error}."

    known, names, descriptions = table(vendor), [], []
    for chip in chips:
        if (name := known.canonical_name(chip)) in known.names:
            names.append(name)
            descriptions.append(chip if name == chip else f"{chip} (which runs {name}'s code)")
        else:  # An old card that only drives the screen must not stop the build for the others.
            why = known.unbuildable.get(chip, "opkiln cannot be built for it")
            descriptions.append(f"{chip} (left out, as {why})")
    return list(dict.fromkeys(names)), f"`-C {flag}=auto` found {', '.join(descriptions)}."
