"""Plans group-wise quantization to floats of 4 to 12 bits. The shapes have been checked."""

from typing import NamedTuple

from opkiln._core.plan import Plan
from opkiln._core.row_kernels import RowKernels
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._quantize.groups import Groups, new_seed


class FloatFormat(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    has_subnormals: bool = True

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    def fields(self) -> dict[str, float]:
        exponent_bits, mantissa_bits, has_subnormals = map(int, self)
        # No code is kept for infinity or NaN, so the largest value has every bit set.
        largest = (2 - 2.0**-mantissa_bits) * 2.0 ** (2 ** (exponent_bits - 1))
        return {
            "mantissa_bits": mantissa_bits,
            "has_subnormals": has_subnormals,
            "largest": largest,
        }


FLOAT_FORMATS = {
    f"e{e}m{m}": FloatFormat(e, m) for e, m in ((4, 7), (4, 3), (5, 2), (3, 2), (2, 1))
}

_CODE_ALIGNMENT = {4: 4, 6: 2, 8: 4, 12: 4}  # The bytes to align codes to, by their width in bits.


def encode_floats(
    plan: Plan, input: TensorSpec, groups: Groups, format: FloatFormat, stochastic: bool = False
) -> None:
    count = groups.codes.size(0)
    RowKernels("quantize", f"encode_fp{format.bits}").launch(
        plan,
        count,
        count and input.numel() // count,
        input=input,
        groups=groups.fields(),
        format=format.fields(),
        seed=new_seed(plan) if stochastic else None,
        streamed=stochastic or not groups.are_aligned(_CODE_ALIGNMENT[format.bits]),
    )


def decode_floats(
    plan: Plan,
    groups: Groups,
    format: FloatFormat,
    output: TensorSpec,
    chosen_slices: TensorSpec | None = None,
) -> None:
    """Decodes groups into `output`, which is contiguous and has a row for each.

    If `chosen_slices` (contiguous int32) is given, the groups are divided into equal slices, and
    only the slices with those indices are decoded.
    """
    count, size = output.shape
    groups_in_slice = count // chosen_slices.numel() if chosen_slices and count else 0
    RowKernels("quantize", f"decode_fp{format.bits}").launch(
        plan,
        count,
        size,
        output=output,
        groups=groups.fields(),
        format=format.fields(),
        chosen_slices=chosen_slices,
        slices=groups_in_slice and groups.codes.size(0) // groups_in_slice,
        groups_in_slice=groups_in_slice,
        streamed=not groups.are_aligned(_CODE_ALIGNMENT[format.bits]),
    )
