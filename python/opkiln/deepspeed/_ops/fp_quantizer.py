"""DeepSpeed's `fp_quantizer` op: group-wise quantization to floats of 4 to 12 bits.

A quantized tensor has one row of bytes for each group: the codes, and then a float32 scale.
"""

import math

import torch
from torch import Tensor

from opkiln._core import checks, in_place
from opkiln._core.plan import Plan
from opkiln._core.planning import planned_with_keywords
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._hook import serving
from opkiln.ops import _quantize, _tokens
from opkiln.ops._quantize import FLOAT_FORMATS, FloatFormat, Groups

__all__ = ["CUDA_IMPL", "dequantize", "get_scales", "quantize", "selective_dequantize"]

CUDA_IMPL = True  # DeepSpeed reads this flag. False would mean another vendor's layout.

_SCALE_BYTES = 4
# Before 0.20, DeepSpeed asks for its 12-bit format with the exponent and mantissa bits swapped.
_FORMATS = {format[:2]: format for format in FLOAT_FORMATS.values()} | {
    (7, 4): FLOAT_FORMATS["e4m7"]
}
_FIRST_WITH_SUBNORMALS = (0, 20)


def _format(exponent_bits: int, mantissa_bits: int) -> FloatFormat:
    """Returns the format as the imported DeepSpeed defines it: with subnormals only from 0.20 on.

    The stored bytes do not say which release wrote them.
    """
    format = _FORMATS.get((exponent_bits, mantissa_bits))
    if format is None:
        raise ValueError(
            f"The format must be one of {', '.join(FLOAT_FORMATS)}, "
            f"not e{exponent_bits}m{mantissa_bits}."
        )
    return format._replace(has_subnormals=not serving.is_older_than(_FIRST_WITH_SUBNORMALS))


def _count_groups(val: TensorSpec, group_size: int) -> int:
    checks.check("val", val)
    if group_size < 1 or val.numel() % group_size:
        raise ValueError(
            f"group_size must divide the {val.numel()} values, and {group_size} does not."
        )
    return val.numel() // group_size


def _check_rows(
    name: str, stored: TensorSpec, row_bytes: int, count: int, *, exactly: bool
) -> None:
    checks.check(name, stored, (torch.uint8, torch.int8))
    rows, extra = divmod(stored.numel(), row_bytes)
    if extra or rows < count or (exactly and rows > count):
        raise ValueError(
            f"{name} must have {count} rows of {row_bytes} bytes, not {stored.numel()} bytes; are "
            "the format and the group size those that it was made with?"
        )


def _row_bytes(group_size: int, format: FloatFormat) -> int:
    return _quantize.code_bytes(group_size, format.bits) + _SCALE_BYTES


def _groups_in(plan: Plan, stored: TensorSpec, row_bytes: int) -> Groups:
    rows = plan.dense(stored).view(stored.numel() // row_bytes, row_bytes)
    return Groups(rows, rows.narrow(1, row_bytes - _SCALE_BYTES, _SCALE_BYTES))


@planned_with_keywords
def quantize(
    plan: Plan,
    out: TensorSpec,
    val: TensorSpec,
    group_size: int,
    stochastic_rounding: bool,
    q_bits: int,
    q_mantisa_bits: int,
) -> TensorSpec:
    format = _format(q_bits - q_mantisa_bits - 1, q_mantisa_bits)
    plan.lead_with(val)
    count, row_bytes = _count_groups(val, group_size), _row_bytes(group_size, format)
    _check_rows("out", out, row_bytes, count, exactly=True)
    with in_place.writing(plan, (val,), out=out) as (written,):
        groups = _groups_in(plan, written, row_bytes)
        _quantize.encode_floats(plan, val, groups, format, bool(stochastic_rounding))
    return out


def _decode(
    plan: Plan,
    val_q: TensorSpec,
    val: TensorSpec,
    group_size: int,
    format: FloatFormat,
    *selection: TensorSpec,
) -> None:
    """`selection` is empty, or else has the indices of the slices to decode."""
    plan.lead_with(val_q)
    count, row_bytes = _count_groups(val, group_size), _row_bytes(group_size, format)
    _check_rows("val_q", val_q, row_bytes, 0 if selection else count, exactly=not selection)
    for indexes in selection:
        checks.check("indexes", indexes, _tokens.INDEX_DTYPES)
        if indexes.dim() != 1 or (count % indexes.size(0) if indexes.size(0) else count):
            raise ValueError(
                f"indexes must be a vector whose length divides the {count} groups of val, not of "
                f"shape {indexes.shape}."
            )
    with in_place.writing(plan, (val_q, *selection), val=val) as (written,):
        if not val_q.numel():  # The kernel reads the first group in place of a missing one.
            plan.call(Tensor.fill_, written, math.nan)
            return
        groups, rows = _groups_in(plan, val_q, row_bytes), written.view(count, group_size)
        slices = (_tokens.as_int32(plan, each) for each in selection)
        _quantize.decode_floats(plan, groups, format, rows, *slices)


@planned_with_keywords
def dequantize(
    plan: Plan,
    val: TensorSpec,
    val_q: TensorSpec,
    group_size: int,
    q_mantisa_bits: int,
    q_exponent_bits: int,
) -> None:
    """Decodes `val_q` into `val`."""
    _decode(plan, val_q, val, group_size, _format(q_exponent_bits, q_mantisa_bits))


@planned_with_keywords
def selective_dequantize(
    plan: Plan,
    val: TensorSpec,
    val_q: TensorSpec,
    indexes: TensorSpec,
    group_size: int,
    q_mantisa_bits: int,
    q_exponent_bits: int,
) -> None:
    """Decodes into `val` the slices that `indexes` names. An index out of range gives NaN."""
    _decode(plan, val_q, val, group_size, _format(q_exponent_bits, q_mantisa_bits), indexes)


def get_scales(out: Tensor, num_groups: int) -> Tensor:
    """Returns the first four bytes of each row as float32: a view, if they are aligned."""
    checks.check("out", out, (torch.uint8, torch.int8))
    if out.dim() != 2 or not 0 <= num_groups <= len(out) or out.size(1) < _SCALE_BYTES:
        raise ValueError(
            f"out must have {num_groups} rows of 4 bytes or more, not the shape {tuple(out.shape)}."
        )
    scales = out[:num_groups, :_SCALE_BYTES]
    if (scales.data_ptr() | scales.stride(0)) % _SCALE_BYTES or scales.stride(1) != 1:
        scales = scales.new_empty(scales.shape).copy_(scales)
    return scales.view(torch.float32)
