"""Plans group-wise quantization to 4- and 8-bit integers. The shapes have been checked."""

from typing import NamedTuple

from opkiln._core.plan import Plan
from opkiln._core.row_kernels import RowKernels
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._quantize.groups import Groups, new_seed

INTEGER_BITS = (4, 8)


class Shuffle(NamedTuple):
    """The reordering of groups that ZeRO++ calls a swizzle. See kernels/quantize/arguments.h."""

    run: int
    stages: int
    nodes: int
    devices: int


def encode_integers(
    plan: Plan,
    input: TensorSpec,
    groups: Groups,
    bits: int,
    *,
    shuffle: Shuffle | None = None,
    error: TensorSpec | None = None,
    error_decay: float = 0.0,
    divides_quickly: bool = False,
) -> None:
    """`error` is the error feedback, which is contiguous and is updated in place."""
    count, parameters = groups.scales.shape
    RowKernels("quantize", f"encode_int{bits}{'_feedback' if error else ''}").launch(
        plan,
        count,
        count and input.numel() // count,
        input=input,
        error=error,
        groups=groups.fields(),
        shuffle=shuffle,
        error_decay=error_decay,
        has_offset=parameters == 2,
        divides_quickly=divides_quickly,
        streamed=not groups.are_aligned(bits),
    )


def decode_integers(
    plan: Plan, groups: Groups, bits: int, output: TensorSpec, parts: int = 1
) -> None:
    """Writes the sum of the groups' equal `parts` into the contiguous `output`."""
    total, parameters = groups.scales.shape
    count = total // parts
    RowKernels("quantize", f"{'decode' if parts == 1 else 'add'}_int{bits}").launch(
        plan,
        count,
        count and output.numel() // count,
        output=output,
        groups=groups.fields(),
        has_offset=parameters == 2,
        parts=parts,
        streamed=not groups.are_aligned(bits),
    )


def decode_unsigned(
    plan: Plan, groups: Groups, minima: TensorSpec, bits: int, output: TensorSpec
) -> None:
    """Writes `code / scale + minimum` into `output`, which has a row for each group.

    The scales and minima are contiguous float16.
    """
    RowKernels("quantize", f"decode_uint{bits}").launch(
        plan, *output.shape, output=output, groups=groups.fields(), minima=minima
    )


def fake_quantize(
    plan: Plan,
    rows: TensorSpec,
    bits: int,
    *,
    has_offset: bool,
    stochastic: bool,
    divides_quickly: bool,
) -> None:
    """Quantizes and dequantizes each row of a contiguous matrix, in place."""
    RowKernels("quantize", "fake_quantize").launch(
        plan,
        *rows.shape,
        values=rows,
        seed=new_seed(plan) if stochastic else None,
        levels=2.0 ** int(bits),
        has_offset=has_offset,
        divides_quickly=divides_quickly,
    )
