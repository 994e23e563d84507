"""Parses a real `.hsaco` or `.cubin` for the kernel metadata that a GPU runtime would read."""

import ctypes
import functools
import io
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack
from elftools.elf.elffile import ELFFile

_NT_AMDGPU_METADATA = 32
_EIATTR_MAX_THREADS = 0x05
_EIATTR_FRAME_SIZE = 0x11
_EIATTR_KPARAM_INFO = 0x17
_EIATTR_CBANK_PARAM_SIZE = 0x19


class KernelInfo(NamedTuple):
    argument_bytes: int
    max_threads: int
    wave_size: int
    shared_bytes: int
    # Per-lane memory for register spills and for arrays that are not in registers.
    scratch_bytes: int
    spilled_registers: int  # AMD can also spill from one kind of register into another.
    # AMD's metadata gives these. From gfx90a on, a lane's VGPRs include its AGPRs.
    vgprs: int = 0
    agprs: int = 0
    sgprs: int = 0
    # ptxas leaves a gap before a struct that is aligned to more than 16 bytes.
    argument_offset: int = 0


class CodeObject(NamedTuple):
    architecture: str
    kernels: dict[str, KernelInfo]


def image_at(address: int) -> bytes:
    """Returns the ELF file at `address`. The load call passes no length, so the header gives it."""
    header = ctypes.string_at(address, 64)
    if not header.startswith(b"\x7fELF"):
        raise ValueError("not an ELF file")
    segments_at, sections_at = struct.unpack_from("<QQ", header, 32)
    segment_bytes, segments, section_bytes, sections = struct.unpack_from("<4H", header, 54)
    ends = segments_at + segments * segment_bytes, sections_at + sections * section_bytes
    return ctypes.string_at(address, max(ends))


def _parse_amd(elf: Any) -> CodeObject:
    notes = elf.get_section_by_name(".note").iter_notes()
    (packed,) = (note["n_descdata"] for note in notes if note["n_type"] == _NT_AMDGPU_METADATA)
    metadata = msgpack.unpackb(packed)
    kernels = {}
    for kernel in metadata["amdhsa.kernels"]:
        explicit = [arg for arg in kernel[".args"] if not arg[".value_kind"].startswith("hidden")]
        kernels[kernel[".name"]] = KernelInfo(
            argument_bytes=max(arg[".offset"] + arg[".size"] for arg in explicit),
            max_threads=kernel[".max_flat_workgroup_size"],
            wave_size=kernel[".wavefront_size"],
            shared_bytes=kernel[".group_segment_fixed_size"],
            scratch_bytes=kernel[".private_segment_fixed_size"],
            spilled_registers=kernel[".vgpr_spill_count"] + kernel[".sgpr_spill_count"],
            vgprs=kernel[".vgpr_count"],
            agprs=kernel.get(".agpr_count", 0),
            sgprs=kernel[".sgpr_count"],
        )
    return CodeObject(metadata["amdhsa.target"].rpartition("--")[2], kernels)


def _nvidia_attributes(data: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    offset = 0
    while offset < len(data):
        form, attribute, value = struct.unpack_from("<BBH", data, offset)
        offset += 4
        if form == 4:  # The value is the length of what follows.
            yield attribute, struct.unpack_from(f"<{value // 4}I", data, offset)
            offset += value
        else:
            yield attribute, (value,)


def _parse_nvidia(elf: Any) -> CodeObject:
    sections = {section.name: section for section in elf.iter_sections()}
    frames = {
        sections[".symtab"].get_symbol(values[0]).name: values[1]
        for attribute, values in _nvidia_attributes(sections[".nv.info"].data())
        if attribute == _EIATTR_FRAME_SIZE
    }
    kernels = {}
    for name in (each.removeprefix(".text.") for each in sections if each.startswith(".text.")):
        attributes = dict(_nvidia_attributes(sections[f".nv.info.{name}"].data()))
        shared = sections.get(f".nv.shared.{name}")
        offset = attributes[_EIATTR_KPARAM_INFO][1] >> 16
        kernels[name] = KernelInfo(
            argument_bytes=attributes[_EIATTR_CBANK_PARAM_SIZE][0] - offset,
            argument_offset=offset,
            max_threads=attributes[_EIATTR_MAX_THREADS][0],
            wave_size=32,
            shared_bytes=0 if shared is None else shared["sh_size"],
            scratch_bytes=frames[name],
            spilled_registers=0,
        )
    shift = 8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else 0
    return CodeObject(f"sm_{elf['e_flags'] >> shift & 0xFF}", kernels)


@functools.cache
def parse(image: bytes) -> CodeObject:
    elf: Any = ELFFile(io.BytesIO(image))
    return _parse_amd(elf) if elf["e_machine"] == "EM_AMDGPU" else _parse_nvidia(elf)
