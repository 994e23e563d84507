"""`quantize`, `dequantize` and what passes between them."""

import dataclasses
import math
import numbers
from collections.abc import Callable

import torch
from torch import Tensor

from opkiln._core import checks, custom_op
from opkiln._core.dtypes import DTYPES
from opkiln._core.launch_cache import cached_launch
from opkiln.ops._quantize import floats, integers
from opkiln.ops._quantize.groups import Groups, code_bytes

_VERSION = 1
_INTEGERS = {"int8": 8, "int4": 4}
_BITS = _INTEGERS | {name: format.bits for name, format in floats.FLOAT_FORMATS.items()}


def _check_format(format: str) -> None:
    if format not in _BITS:
        raise ValueError(f"format must be one of {', '.join(_BITS)}, not {format!r}.")


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"dtype must be float32, float16 or bfloat16, not {dtype}.")


def _count_groups(size: int, group_size: int) -> int:
    if not isinstance(group_size, (int, torch.SymInt)) or group_size < 1 or size % group_size:
        raise ValueError(f"group_size must divide the {size} elements, and {group_size} does not.")
    return size // group_size


def _check_layout(codes: Tensor, scales: Tensor, format: str, count: int, group_size: int) -> None:
    has_offset = format in _INTEGERS and scales.shape[1:] == (2,)
    columns = code_bytes(group_size, _BITS[format]), 2 if has_offset else 1
    if codes.shape != (count, columns[0]) or scales.shape != (count, columns[1]):
        raise ValueError(
            f"codes {tuple(codes.shape)} and scales {tuple(scales.shape)} are not those of {count} "
            f"groups of {group_size} in {format}."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """A tensor's codes, with all that it takes to decode them. docs/ops.md gives the layout.

    Once `opkiln.ops` is imported, `torch.load` opens one under `weights_only=True`.

    Attributes:
        codes: uint8 `[groups, bytes]`.
        scales: float32 `[groups, 1]`, or `[groups, 2]` with an offset for each group.
        format: As `quantize` takes it.
        group_size: Likewise.
        shape: The original tensor's.
        dtype: Likewise.
        version: Of the layout.
    """

    codes: Tensor = dataclasses.field(repr=False)
    scales: Tensor = dataclasses.field(repr=False)
    format: str
    group_size: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    version: int = _VERSION

    def __post_init__(self) -> None:
        if self.version != _VERSION:
            raise ValueError(
                f"This tensor's layout has version {self.version}, and this opkiln reads "
                f"{_VERSION}; install a newer one."
            )
        _check_format(self.format)
        _check_dtype(self.dtype)
        checks.check("codes", self.codes, (torch.uint8,))
        checks.check("scales", self.scales, (torch.float32,))
        count = _count_groups(math.prod(self.shape), self.group_size)
        _check_layout(self.codes, self.scales, self.format, count, self.group_size)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Loading then calls the constructor, and so checks the file."""
        return Quantized, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def to(self, device: torch.device | str | int) -> "Quantized":
        """Returns the same codes on another device."""
        device = torch.device(device)
        return dataclasses.replace(self, codes=self.codes.to(device), scales=self.scales.to(device))


Quantized.__module__ = "opkiln.ops"  # Saved files name the class by this.
torch.serialization.add_safe_globals([Quantized])


def _fake_encode(input: Tensor, format: str, group_size: int, has_offset: bool) -> Groups:
    count = input.numel() // group_size
    return integers.new_groups(input, count, group_size, _BITS[format], has_offset)


@cached_launch
def _encode(input: Tensor, format: str, group_size: int, has_offset: bool) -> tuple[Tensor, Tensor]:
    place = checks.native_place(input=input)
    groups = _fake_encode(input, format, group_size, has_offset)
    if format in _INTEGERS:
        integers.encode_integers(place, input, groups, _INTEGERS[format])
    else:
        floats.encode_floats(place, input, groups, floats.FLOAT_FORMATS[format])
    return groups.codes, groups.scales


def _fake_decode(
    codes: Tensor, scales: Tensor, format: str, group_size: int, dtype: torch.dtype
) -> Tensor:
    return codes.new_empty((codes.shape[0], group_size), dtype=dtype)


@cached_launch
def _decode(
    codes: Tensor, scales: Tensor, format: str, group_size: int, dtype: torch.dtype
) -> Tensor:
    _check_layout(codes, scales, format, len(codes), group_size)
    place = checks.native_place(codes=codes, scales=scales)
    groups = Groups(codes.contiguous(), checks.dense(scales))
    output = _fake_decode(codes, scales, format, group_size, dtype)
    if format in _INTEGERS:
        integers.decode_integers(place, groups, _INTEGERS[format], output)
    else:
        floats.decode_floats(place, groups, floats.FLOAT_FORMATS[format], output)
    return output


_ENCODE = custom_op.define(
    "quantize(Tensor input, str format, SymInt group_size, bool has_offset) -> (Tensor, Tensor)",
    _encode,
    lambda *arguments: tuple(_fake_encode(*arguments)),
)
_DECODE: Callable[..., Tensor] = custom_op.define(
    "dequantize(Tensor codes, Tensor scales, str format, SymInt group_size, ScalarType dtype)"
    " -> Tensor",
    _decode,
    _fake_decode,
)


def quantize(
    input: Tensor, format: str = "int8", *, group_size: int | None = None, symmetric: bool = True
) -> Quantized:
    """Encodes each value as the nearest code times a scale, with one scale for each group.

    A group that has a NaN or an infinity decodes as NaN throughout. No gradient flows back.

    Args:
        input: Of any shape.
        format: "int8" or "int4", or one of the floats "e4m7", "e4m3", "e5m2", "e3m2" and "e2m1".
        group_size: A group is this many consecutive elements. By default it is the last dimension.
        symmetric: If false, each group of integers also has an offset, the middle of its range.
    """
    checks.check("input", input)
    _check_format(format)
    if not symmetric and format not in _INTEGERS:
        raise ValueError(f"symmetric=False is for int8 and int4, as {format} has a sign.")
    if group_size is None:
        group_size = (input.shape[-1] if input.dim() else 1) or 1
    elif isinstance(group_size, numbers.Integral):  # numpy's too.
        group_size = int(group_size)
    _count_groups(input.numel(), group_size)
    input = input.detach() if input.requires_grad else input
    codes, scales = _ENCODE(input, format, group_size, not symmetric)
    return Quantized(codes, scales, format, group_size, tuple(input.shape), input.dtype)


def dequantize(input: Quantized, *, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the values that the codes stand for, in `dtype` or else in the original's."""
    if not isinstance(input, Quantized):
        raise TypeError(f"input must be what quantize() returns, not {type(input).__name__}.")
    dtype = input.dtype if dtype is None else dtype
    _check_dtype(dtype)
    return _DECODE(input.codes, input.scales, input.format, input.group_size, dtype).view(
        input.shape
    )
