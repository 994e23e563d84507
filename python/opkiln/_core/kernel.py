"""A loaded kernel, with the struct and the geometry that its source states."""

import functools
from typing import NamedTuple

from opkiln import _cpu, _devices, _native
from opkiln._core import structs

MAX_THREADS_IN_GRID = 2**32 - 1  # HIP refuses a larger launch.

_ANY_WAVE_SIZE = 32


class Kernel(NamedTuple):
    name: str
    handle: _native.Kernel
    arguments: structs.Layout
    threads: int  # The largest block, from OPKILN_KERNEL.
    geometry: dict[str, int]  # What OPKILN_GEOMETRY states.


@functools.cache
def _facts(name: str, wave_size: int) -> tuple[structs.Layout, int, dict[str, int]] | None:
    layout, geometry = _native.kernel_facts(name, wave_size)
    return layout and (structs.parse(layout), geometry.pop("threads"), geometry)


def exists(name: str) -> bool:
    return _facts(name, _ANY_WAVE_SIZE) is not None


def geometry(name: str) -> dict[str, int]:
    """Returns a kernel's geometry without a device, for numbers that no warp size changes."""
    facts = _facts(name, _ANY_WAVE_SIZE)
    assert facts is not None, f"no source has a kernel {name}"
    return facts[2]


def load(device: _devices.Device | _cpu.Cpu, family: str, name: str) -> Kernel:
    handle = device.kernel(family, name)
    facts = _facts(
        name, device.wave_size if isinstance(device, _devices.Device) else _ANY_WAVE_SIZE
    )
    assert facts is not None, f"{name} has code, so its source has stated its facts"
    return Kernel(name, handle, *facts)
