"""A loaded kernel, with the struct and the geometry that its source states."""

import functools
from typing import NamedTuple

from opkiln import _code_objects, _cpu, _devices, _native
from opkiln._core import structs

MAX_THREADS_IN_GRID = 2**32 - 1  # HIP refuses a larger launch.

_ANY_ARCHITECTURE = "gfx1100"

_Facts = tuple[structs.Layout, int, dict[str, int]]


class Kernel(NamedTuple):
    name: str
    handle: _native.Kernel
    arguments: structs.Layout
    threads: int  # The largest block, from OPKILN_KERNEL.
    geometry: dict[str, int]  # What OPKILN_GEOMETRY states.


@functools.cache
def _facts(name: str, architecture: str) -> _Facts | None:
    layout, geometry = _native.kernel_facts(name, architecture)
    return layout and (structs.parse(layout), geometry.pop("threads"), geometry)


def exists(name: str) -> bool:
    return _facts(name, _ANY_ARCHITECTURE) is not None


def geometry(name: str) -> dict[str, int]:
    """Returns a kernel's geometry without a device, for numbers that no architecture changes."""
    facts = _facts(name, _ANY_ARCHITECTURE)
    assert facts is not None, f"no source has a kernel {name}"
    return facts[2]


def _facts_on(gpu: _devices.Device, family: str, name: str) -> _Facts | None:
    return _facts(name, _code_objects.best_built(family, gpu.architecture))


def is_built_for(gpu: _devices.Device, family: str, name: str) -> bool:
    """Whether the GPU has a kernel that its source defines only for some architectures."""
    return _facts_on(gpu, family, name) is not None


def load(device: _devices.Device | _cpu.Cpu, family: str, name: str) -> Kernel:
    if isinstance(device, _devices.Device):
        facts = _facts_on(device, family, name)
        handle = device.kernel(family, name, facts[2].get("shared_bytes", 0) if facts else 0)
    else:
        facts, handle = _facts(name, _ANY_ARCHITECTURE), device.kernel(family, name)
    assert facts is not None, f"{name} has code, so its source has stated its facts"
    return Kernel(name, handle, *facts)
