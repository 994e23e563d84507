"""The layouts of the kernels' argument structs, whose fields are set by name."""

import functools
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from opkiln import _native

# What the native library gives for a struct: its size, and each field's name, type, depth, format
# and offset.
NativeLayout = tuple[int, list[tuple[str, str, int, str, int]]]


class Field(NamedTuple):
    type: str  # As the header spells it.
    format: str  # A format character of the `struct` module. An inner struct has none.
    offset: int
    fields: dict[str, "Field"]  # Those of an inner struct.


class Layout(NamedTuple):
    size: int
    fields: dict[str, Field]


def parse(layout: NativeLayout) -> Layout:
    size, listed = layout
    scopes: list[dict[str, Field]] = [{}]
    for name, type, depth, format, offset in listed:
        field = scopes[depth][name] = Field(type, format, offset, {})
        scopes[depth + 1 :] = [field.fields]
    return Layout(size, scopes[0])


def assign(owner: str, fields: dict[str, Field], values: Any) -> Iterator[tuple[str, Field, Any]]:
    """Yields the full name of each number or pointer, its field, and its value.

    `values` is a mapping or a NamedTuple with exactly the struct's fields. So is the value of an
    inner struct, unless it is None, which leaves all of that struct zero.
    """
    named = values if isinstance(values, Mapping) else values._asdict()
    faults = [f"has no field {name}" for name in named if name not in fields]
    faults += [f"needs {name}" for name in fields if name not in named]
    if faults:
        raise TypeError(f"{owner} {' and '.join(faults)}; its fields are {', '.join(fields)}.")
    for name, field in fields.items():
        if field.format:
            yield f"{owner}.{name}", field, named[name]
        elif named[name] is not None:
            yield from assign(f"{owner}.{name}", field.fields, named[name])


def tensor_maps(fields: dict[str, Field]) -> Iterator[int]:
    """Yields the offset of each TensorMap at any depth, which is that of its first field."""
    for field in fields.values():
        if field.type.rpartition("::")[2] == "TensorMap":
            yield field.fields["address"].offset
        elif field.fields:
            yield from tensor_maps(field.fields)


@functools.cache
def _packer(name: str) -> tuple[struct.Struct, list[str]]:
    size, listed = _native.struct_layout(name)
    formats, names = "", []
    for field, _, _, format, offset in listed:
        if format:
            formats += f"{offset - struct.calcsize(formats)}x{format}"
            names.append(field)
    return struct.Struct(f"{formats}{size - struct.calcsize(formats)}x"), names


def pack(name: str, /, **values: float) -> bytes:
    """Packs an optimizer's options, which change at every step. Inner structs' fields are named as
    if they were the struct's own, and pointers are addresses.
    """
    packer, fields = _packer(name)
    if len(values) != len(fields):
        raise KeyError(f"{name} has the fields {fields}, not {list(values)}")
    return packer.pack(*map(values.__getitem__, fields))
