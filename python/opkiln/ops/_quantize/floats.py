"""Launches group-wise quantization to floats of 4 to 12 bits. The shapes have been checked."""

from typing import NamedTuple

from torch import Tensor

from opkiln._core.checks import as_rows
from opkiln._core.dtypes import HALVES
from opkiln._core.row_launch import RowKernels
from opkiln._placement import Placement
from opkiln.ops._quantize.groups import Groups, are_aligned, new_seed


class FloatFormat(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    has_subnormals: bool = True

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    def fields(self) -> tuple[int, bool, float]:
        # No code is kept for infinity or NaN, so the largest value has every bit set.
        largest = (2 - 2.0**-self.mantissa_bits) * 2.0 ** (2 ** (self.exponent_bits - 1))
        return self.mantissa_bits, self.has_subnormals, largest


FLOAT_FORMATS = {
    f"e{e}m{m}": FloatFormat(e, m) for e, m in ((4, 7), (4, 3), (5, 2), (3, 2), (2, 1))
}

_CODE_ALIGNMENT = {4: 4, 6: 2, 8: 4, 12: 4}  # The bytes to align codes to, by their width in bits.
_ENCODE = {
    bits: RowKernels("quantize", f"encode_fp{bits}", "FloatEncoding", 1024, 4, HALVES)
    for bits in _CODE_ALIGNMENT
}
_DECODE = {
    bits: RowKernels("quantize", f"decode_fp{bits}", "FloatDecoding", 256, 2, HALVES, reduces=False)
    for bits in _CODE_ALIGNMENT
}


def encode_floats(
    place: Placement | None,
    input: Tensor,
    groups: Groups,
    format: FloatFormat,
    stochastic: bool = False,
) -> None:
    count, fields = len(groups.codes), groups.fields()
    size = count and input.numel() // count
    seed = new_seed(input) if stochastic else None
    _ENCODE[format.bits].launch(
        place,
        count,
        size,
        (as_rows(input, size),),
        (),
        *fields,
        *format.fields(),
        0 if seed is None else seed.data_ptr(),
        streamed=stochastic or not are_aligned(fields, _CODE_ALIGNMENT[format.bits]),
    )


def decode_floats(
    place: Placement | None,
    groups: Groups,
    format: FloatFormat,
    output: Tensor,
    chosen_slices: Tensor | None = None,
) -> None:
    """Decodes groups into `output`, which is contiguous and has a row for each.

    If `chosen_slices` (contiguous int32) is given, the groups are divided into equal slices, and
    only the slices with those indices are decoded.
    """
    (count, size), fields = output.shape, groups.fields()
    choice = 0, 0, 0
    if chosen_slices is not None and count:
        groups_in_slice = count // len(chosen_slices)
        choice = chosen_slices.data_ptr(), len(groups.codes) // groups_in_slice, groups_in_slice
    _DECODE[format.bits].launch(
        place,
        count,
        size,
        (output,),
        (),
        *fields,
        *format.fields(),
        *choice,
        streamed=not are_aligned(fields, _CODE_ALIGNMENT[format.bits]),
    )
