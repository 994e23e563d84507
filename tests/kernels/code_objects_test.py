"""What the compilers made of the kernels, read from the wheel's own code objects."""

import functools
import io
import struct

import pytest
from elftools.elf.elffile import ELFFile

from opkiln import _catalog, _code_objects
from tests.kernels import spills
from tests.mock_device import code_object

MANIFEST = _code_objects.manifest()
BUILT = list(MANIFEST.families["adam"])
AMD = [name for name in BUILT if MANIFEST.architectures[name].vendor == "rocm"]
HGMMA = 0x9F0


def image(family, architecture):
    return _code_objects.read(MANIFEST.families[family][architecture])


@functools.cache
def kernels(family, architecture):
    """Returns the names that an architecture must have.

    They are those of gfx942 or, from Ampere on, of sm_90, less the ones for its warpgroups. For
    those two, tests/selftest/family_test.py holds them to be exactly what Python launches.
    """
    is_like_ampere = architecture.startswith("sm_") and int(architecture[3:]) >= 80
    model = "sm_90" if is_like_ampere and family == "attention" else "gfx942"
    names = code_object.parse(image(family, model)).kernels
    return {name for name in names if architecture == "sm_90" or "_warpgroup_" not in name}


def test_the_table():
    vendors = [row.vendor for row in MANIFEST.architectures.values()]
    assert vendors.count("rocm") == 27
    nvidia = [name for name, row in MANIFEST.architectures.items() if row.vendor == "cuda"]
    assert nvidia == [f"sm_{number}" for number in (70, 75, 80, 86, 89, 90, 100, 120)]


def test_every_family_is_built_for_the_same_architectures():
    assert {family for op in _catalog.OPS for family in op.gpu_families} <= MANIFEST.families.keys()
    assert [family for family, built in MANIFEST.families.items() if list(built) != BUILT] == []


@pytest.mark.parametrize("architecture", BUILT)
@pytest.mark.parametrize("family", MANIFEST.families)
def test_every_kernel_is_there_and_only_known_ones_spill(family, architecture):
    code = code_object.parse(image(family, architecture))
    assert code.architecture == architecture  # With no xnack or sramecc setting, too.
    assert code.kernels.keys() == kernels(family, architecture)
    assert code.kernels
    spilling = {
        name for name, each in code.kernels.items() if each.scratch_bytes or each.spilled_registers
    }
    spills.check(family, architecture, code.kernels, spilling)
    for kernel in code.kernels.values():
        if architecture not in ("sm_70", "sm_75"):
            assert kernel.scratch_bytes <= spills.MOST_BYTES_FROM_AMPERE_ON
        assert kernel.wave_size == MANIFEST.architectures[architecture].wave_size
        assert kernel.argument_bytes <= 4096 - 256


@pytest.mark.parametrize("architecture", AMD)
def test_amd_code_is_version_5(architecture):
    elf_abi_version = image("adam", architecture)[8]
    assert elf_abi_version == 3


@pytest.mark.parametrize("architecture", [name for name in BUILT if name not in AMD])
@pytest.mark.parametrize("family", spills.TILE_FAMILIES)
def test_nvidia_code_uses_the_tensor_cores(architecture, family):
    """The toolchain has no disassembler, but an instruction's low 12 bits are its opcode."""
    hmma = 0x236 if architecture == "sm_70" else 0x23C
    elf = ELFFile(io.BytesIO(image(family, architecture)))
    multiplying = spills.multiplying(family, kernels(family, architecture))
    for kernel in kernels(family, architecture):
        code = elf.get_section_by_name(f".text.{kernel}").data()
        opcodes = {word & 0xFFF for (word,) in struct.iter_unpack("<H14x", code)}
        lacks_dtype = architecture in ("sm_70", "sm_75") and "bfloat16" in kernel
        opcode = HGMMA if "_warpgroup_" in kernel else hmma
        assert (opcode in opcodes) == (kernel in multiplying and not lacks_dtype), kernel
