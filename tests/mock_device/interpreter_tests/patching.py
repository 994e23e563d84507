"""Replaces instructions in a real code object."""

import io
from typing import Any

from elftools.elf.elffile import ELFFile

from tests.mock_device import code_object
from tests.mock_device.interpreter import disassembly, snippets

_NOP = bytes.fromhex("000080bf")


def _offset_of(image: bytes, address: int) -> int:
    elf: Any = ELFFile(io.BytesIO(image))
    (offset,) = elf.address_offsets(address)
    return int(offset)


def _with_bytes(image: bytes, address: int, replacement: bytes) -> bytes:
    at = _offset_of(image, address)
    return image[:at] + replacement + image[at + len(replacement) :]


def without(image: bytes, *instructions: disassembly.Instruction) -> bytes:
    for each in instructions:
        image = _with_bytes(image, each.address, _NOP * (each.size // 4))
    return image


def replaced(image: bytes, instruction: disassembly.Instruction, text: str) -> bytes:
    assembled = snippets.assemble(code_object.parse(image).architecture, text)
    new = disassembly.functions(assembled)[snippets.KERNEL][0]
    assert new.size <= instruction.size
    encoding = assembled[_offset_of(assembled, new.address) :][: new.size]
    return _with_bytes(without(image, instruction), instruction.address, encoding)


def _in_descriptor(image: bytes, kernel: str, offset: int) -> int:
    elf: Any = ELFFile(io.BytesIO(image))
    (descriptor,) = elf.get_section_by_name(".dynsym").get_symbol_by_name(f"{kernel}.kd")
    return int(descriptor["st_value"]) + offset


def with_rsrc1(image: bytes, kernel: str, *, cleared: int = 0, set: int = 0) -> bytes:
    """Changes bits of the word of the descriptor that has the registers and the float modes."""
    address = _in_descriptor(image, kernel, 48)
    word = int.from_bytes(image[_offset_of(image, address) :][:4], "little")
    return _with_bytes(image, address, (word & ~cleared | set).to_bytes(4, "little"))
