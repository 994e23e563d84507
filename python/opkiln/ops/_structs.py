"""Packs kernels' argument structs, in the layout that the C++ compiler gave them."""

import functools
import struct

from opkiln import _native


@functools.cache
def _layout(name: str) -> tuple[struct.Struct, list[str]]:
    size, fields = _native.struct_layout(name)
    formats = ""
    for _, code, offset in fields:
        formats += f"{offset - struct.calcsize(formats)}x{code}"
    formats += f"{size - struct.calcsize(formats)}x"
    return struct.Struct(formats), [field for field, _, _ in fields]


@functools.cache
def packer(name: str) -> struct.Struct:
    """Its `pack` takes the fields in their order, which is quicker than by name."""
    return _layout(name)[0]


def pointer_fields(name: str) -> list[int]:
    """Returns their places among the fields."""
    return [at for at, (_, code, _) in enumerate(_native.struct_layout(name)[1]) if code == "P"]


def pack(name: str, /, **values: float) -> bytes:
    """Takes a number for each field, those of inner structs too. A pointer's is its address."""
    layout, fields = _layout(name)
    if len(values) != len(fields):
        raise KeyError(f"{name} has the fields {fields}, not {list(values)}")
    return layout.pack(*map(values.__getitem__, fields))
