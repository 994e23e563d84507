"""Group-wise quantization: `quantize`, `dequantize`, and the `Quantized` tensor between them."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from opkiln._core import checks, custom_op, scalars
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import AnyTensor, TensorSpec
from opkiln.ops._quantize import floats, integers
from opkiln.ops._quantize.groups import Groups, code_bytes

_VERSION = 1
_INTEGERS = {"int8": 8, "int4": 4}
_BITS = _INTEGERS | {name: format.bits for name, format in floats.FLOAT_FORMATS.items()}


def _count_groups(size: int, group_size: int) -> int:
    if group_size < 1 or size % group_size:
        raise ValueError(f"group_size must divide the {size} elements, and {group_size} does not.")
    return size // group_size


def _check_layout(
    codes: AnyTensor, scales: AnyTensor, format: str, count: int, group_size: int
) -> None:
    has_offset = format in _INTEGERS and scales.shape[1:] == (2,)
    columns = code_bytes(group_size, _BITS[format]), 2 if has_offset else 1
    if codes.shape != (count, columns[0]) or scales.shape != (count, columns[1]):
        raise ValueError(
            f"codes {tuple(codes.shape)} and scales {tuple(scales.shape)} are not those of {count} "
            f"groups of {group_size} in {format}."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """A quantized tensor: its codes, with all that it takes to decode them.

    `quantize` makes one and `dequantize` reads it. Each argument becomes a read-only attribute of
    the same name. `torch.save` stores the object, and once `opkiln.ops` is imported, `torch.load`
    opens it under `weights_only=True`. docs/quantization.md gives the layout of the bytes.

    Args:
        codes: uint8 `[groups, ceil(group_size * bits / 8)]`, where `groups` is
            `prod(shape) / group_size` and `bits` is the width of the format's codes.
        scales: float32 `[groups, 1]`, or `[groups, 2]` for integers with an offset: the scale, then
            the offset.
        format: The name of the codes' format, one of those that `quantize` takes.
        group_size: How many consecutive elements share a scale.
        shape: The shape of the original tensor.
        dtype: The dtype of the original tensor: float32, float16 or bfloat16.
        version: The version of the layout, which must be 1.

    Raises:
        TypeError: `codes` is not a uint8 tensor, `scales` is not a float32 tensor, or `dtype` is
            not one of the three.
        ValueError: `version` or `format` is unknown, `group_size` does not divide the number of
            elements, or `codes` or `scales` has the wrong shape.
    """

    codes: Tensor = dataclasses.field(repr=False)
    scales: Tensor = dataclasses.field(repr=False)
    format: str
    group_size: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    version: int = _VERSION

    def __post_init__(self) -> None:
        # `torch.load` would refuse a file that held NumPy's numbers or strings.
        for name, value in (
            ("format", str(self.format)),
            ("group_size", scalars.count("group_size", self.group_size)),
            ("shape", scalars.sizes("shape", self.shape)),
            ("version", scalars.count("version", self.version)),
        ):
            object.__setattr__(self, name, value)
        if self.version > _VERSION:
            raise ValueError(
                f"This tensor's layout has version {self.version}, and this opkiln reads "
                f"{_VERSION}; install a newer one."
            )
        if self.version < _VERSION:
            raise ValueError(
                f"version must be {_VERSION}, as no layout has version {self.version}."
            )
        checks.check_choice("format", self.format, _BITS)
        checks.check_dtype(self.dtype)
        checks.check("codes", self.codes, (torch.uint8,))
        checks.check("scales", self.scales, (torch.float32,))
        count = _count_groups(math.prod(self.shape), self.group_size)
        _check_layout(self.codes, self.scales, self.format, count, self.group_size)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Loading then calls the constructor, and so checks the file."""
        return Quantized, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def to(self, device: torch.device | str | int) -> "Quantized":
        """Moves the codes and scales to a device, without decoding them.

        Args:
            device: What `torch.device` takes, such as `"cpu"` or `"cuda:0"`.

        Returns:
            A new `Quantized`. It shares this one's tensors if they are on `device` already.

        Raises:
            TypeError: `device` is not a device, a string or an index. A dtype is not accepted.
            RuntimeError: torch does not know the device's name.
        """
        device = torch.device(device)
        return dataclasses.replace(self, codes=self.codes.to(device), scales=self.scales.to(device))


Quantized.__module__ = "opkiln.ops"  # Saved files name the class by this.
torch.serialization.add_safe_globals([Quantized])


def _fake_encode(
    input: Tensor, format: str, group_size: int, has_offset: bool
) -> tuple[Tensor, Tensor]:
    count = input.numel() // group_size
    return (
        input.new_empty((count, code_bytes(group_size, _BITS[format])), dtype=torch.uint8),
        input.new_empty((count, 2 if has_offset else 1), dtype=torch.float32),
    )


def _encode(
    plan: Plan, input: TensorSpec, format: str, group_size: int, has_offset: bool
) -> tuple[TensorSpec, TensorSpec]:
    count, bits = input.numel() // group_size, _BITS[format]
    codes, scales = groups = Groups(
        plan.new((count, code_bytes(group_size, bits)), torch.uint8),
        plan.new((count, 2 if has_offset else 1), torch.float32),
    )
    if format in _INTEGERS:
        integers.encode_integers(plan, input, groups, bits)
    else:
        floats.encode_floats(plan, input, groups, floats.FLOAT_FORMATS[format])
    return codes, scales


def _fake_decode(
    codes: Tensor, scales: Tensor, format: str, group_size: int, dtype: torch.dtype
) -> Tensor:
    return codes.new_empty((codes.shape[0], group_size), dtype=dtype)


def _decode(
    plan: Plan,
    codes: TensorSpec,
    scales: TensorSpec,
    format: str,
    group_size: int,
    dtype: torch.dtype,
) -> TensorSpec:
    _check_layout(codes, scales, format, codes.size(0), group_size)
    groups = Groups(plan.dense(codes), plan.dense(scales))
    output = plan.new((codes.size(0), group_size), dtype)
    if format in _INTEGERS:
        integers.decode_integers(plan, groups, _INTEGERS[format], output)
    else:
        floats.decode_floats(plan, groups, floats.FLOAT_FORMATS[format], output)
    return output


_ENCODE = custom_op.define(
    "quantize(Tensor input, str format, SymInt group_size, bool has_offset) -> (Tensor, Tensor)",
    _encode,
    _fake_encode,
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
    """Quantizes a tensor to small integers or floats, with one scale for each group of elements.

    For each group, with integer codes of `bits` bits:

        offset = 0                  scale = max(abs(x)) / 2^(bits - 1)    if symmetric
        offset = (max + min) / 2    scale = (max - min) / 2^bits          otherwise
        code = clamp(round((x - offset) / scale), -2^(bits - 1), 2^(bits - 1) - 1)

    And with float codes:

        scale = max(abs(x)) / the largest code
        code = the value of the format that is nearest to x / scale

    Ties round to even for integers, and away from zero for floats. A group that holds a NaN or an
    infinity decodes as NaN throughout. GPUs and the CPU write the same bytes. No gradient flows
    back to `input`.

    Args:
        input: A tensor of any shape in float32, float16 or bfloat16.
        format: `"int8"` or `"int4"`, or a float named for its bits of exponent and mantissa:
            `"e4m7"`, `"e4m3"`, `"e5m2"`, `"e3m2"` or `"e2m1"`, whose largest codes are 510, 480,
            114688, 28 and 6. The floats have no code for infinity or NaN, so the 8-bit ones are not
            torch's `float8`.
        group_size: How many consecutive elements, in row-major order, share a scale. It must divide
            `input.numel()`. None stands for the size of the last dimension.
        symmetric: If false, each group also has an offset. Only the integer formats allow that.

    Returns:
        A `Quantized` on the device of `input`.

    Raises:
        TypeError: `input` is not a float32, float16 or bfloat16 tensor.
        ValueError: `format` is unknown, `group_size` is not a positive integer that divides the
            number of elements, `symmetric` is false for a float format, or `input` is on a device
            other than the CPU or an AMD or NVIDIA GPU.
    """
    checks.check("input", input)
    checks.check_choice("format", format, _BITS)
    if not symmetric and format not in _INTEGERS:
        raise ValueError(f"symmetric=False is for int8 and int4, as {format} has a sign.")
    if group_size is None:
        group_size = (input.shape[-1] if input.dim() else 1) or 1
    group_size = scalars.count("group_size", group_size)
    _count_groups(input.numel(), group_size)
    # Under vmap, `requires_grad` does not tell whether there is anything to detach.
    codes, scales = _ENCODE(input.detach(), format, group_size, not symmetric)
    return Quantized(codes, scales, format, group_size, tuple(input.shape), input.dtype)


def dequantize(input: Quantized, *, dtype: torch.dtype | None = None) -> Tensor:
    """Decodes a quantized tensor.

        output = code * scale + offset

    The offset is zero unless the tensor was quantized with `symmetric=False`.

    Args:
        input: A `Quantized`, from `quantize` or from a saved file.
        dtype: `torch.float32`, `torch.float16` or `torch.bfloat16`. None stands for `input.dtype`,
            which is that of the original tensor.

    Returns:
        A tensor of shape `input.shape` in `dtype`, on the device of the codes.

    Raises:
        TypeError: `input` is not a `Quantized`, or `dtype` is not one of the three.
        ValueError: The codes and the scales are on different devices, or on a device other than the
            CPU or an AMD or NVIDIA GPU.
    """
    if not isinstance(input, Quantized):
        raise TypeError(f"input must be what quantize() returns, not {type(input).__name__}.")
    dtype = input.dtype if dtype is None else dtype
    checks.check_dtype(dtype)
    return _DECODE(input.codes, input.scales, input.format, input.group_size, dtype).view(
        input.shape
    )
