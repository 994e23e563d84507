"""Launches group-wise quantization to 4- and 8-bit integers. The shapes have been checked."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln._core.checks import as_rows
from opkiln._core.dtypes import HALVES
from opkiln._core.row_launch import RowKernels
from opkiln._placement import Placement
from opkiln.ops._quantize.groups import Groups, are_aligned, code_bytes, new_seed

INTEGER_BITS = (4, 8)


def _by_bits(name: str, struct: str, **options: Any) -> dict[int, RowKernels]:
    return {
        bits: RowKernels("quantize", name.format(bits), struct, **options) for bits in INTEGER_BITS
    }


_ENCODE = _by_bits(
    "encode_int{}", "IntegerEncoding", threads=1024, vectors_per_thread=4, dtypes=HALVES
)
_DECODE = _by_bits(
    "decode_int{}",
    "IntegerDecoding",
    threads=256,
    vectors_per_thread=2,
    dtypes=HALVES,
    reduces=False,
)
_ENCODE_WITH_FEEDBACK = _by_bits("encode_int{}_feedback", "IntegerEncoding", dtypes=())
_ADD = _by_bits("add_int{}", "IntegerDecoding", dtypes=(), reduces=False)
_DECODE_UNSIGNED = _by_bits("decode_uint{}", "UnsignedDecoding", dtypes=(), reduces=False)
_FAKE_QUANTIZE = RowKernels("quantize", "fake_quantize", "FakeQuantization", dtypes=())


class Encoding(NamedTuple):
    """What DeepSpeed's functions add to a plain encoding. See kernels/quantize/arguments.h."""

    shuffle: tuple[int, int, int, int] = (0, 0, 0, 0)
    error: Tensor | None = None  # The error feedback, which is contiguous and is updated in place.
    error_decay: float = 0.0
    divides_quickly: bool = False


_PLAIN = Encoding()


def new_groups(beside: Tensor, count: int, size: int, bits: int, has_offset: bool) -> Groups:
    return Groups(
        beside.new_empty((count, code_bytes(size, bits)), dtype=torch.uint8),
        beside.new_empty((count, 2 if has_offset else 1), dtype=torch.float32),
    )


def encode_integers(
    place: Placement | None, input: Tensor, groups: Groups, bits: int, how: Encoding = _PLAIN
) -> None:
    count, parameters = groups.scales.shape
    size, fields = count and input.numel() // count, groups.fields()
    (_ENCODE if how.error is None else _ENCODE_WITH_FEEDBACK)[bits].launch(
        place,
        count,
        size,
        (as_rows(input, size), how.error),
        (),
        *fields,
        *how.shuffle,
        how.error_decay,
        parameters == 2,
        how.divides_quickly,
        streamed=not are_aligned(fields, bits),
    )


def decode_integers(
    place: Placement | None, groups: Groups, bits: int, output: Tensor, parts: int = 1
) -> None:
    """Writes the sum of the groups' equal `parts` into the contiguous `output`."""
    total, parameters = groups.scales.shape
    count, fields = total // parts, groups.fields()
    (_DECODE if parts == 1 else _ADD)[bits].launch(
        place,
        count,
        count and output.numel() // count,
        (output,),
        (),
        *fields,
        parameters == 2,
        parts,
        streamed=not are_aligned(fields, bits),
    )


def decode_unsigned(
    place: Placement | None, groups: Groups, minima: Tensor, bits: int, output: Tensor
) -> None:
    """Writes `code / scale + minimum` into `output`, which has a row for each group.

    The scales and minima are contiguous float16.
    """
    count, size = output.shape
    rest = *groups.fields(), minima.data_ptr()
    _DECODE_UNSIGNED[bits].launch(place, count, size, (output,), (), *rest)


def fake_quantize(
    place: Placement | None,
    rows: Tensor,
    bits: int,
    *,
    has_offset: bool,
    stochastic: bool,
    divides_quickly: bool,
) -> None:
    """Quantizes and dequantizes each row of a contiguous matrix, in place."""
    seed = new_seed(rows) if stochastic else None
    count, size = rows.shape
    rest = 0 if seed is None else seed.data_ptr(), 2.0**bits, has_offset, divides_quickly
    _FAKE_QUANTIZE.launch(place, count, size, (rows,), (), *rest)
