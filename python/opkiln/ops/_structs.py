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


def pack(name: str, /, **values: float) -> bytes:
    """Takes a number for each field, those of inner structs too. A pointer's is its address."""
    packer, fields = _layout(name)
    if len(values) != len(fields):
        raise KeyError(f"{name} has the fields {fields}, not {list(values)}")
    return packer.pack(*map(values.__getitem__, fields))
