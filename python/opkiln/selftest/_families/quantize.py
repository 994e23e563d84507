"""Every quantizer kernel, on values that its format holds exactly or to within half a step."""

import itertools

import torch
from torch import Tensor

from opkiln import ops
from opkiln.deepspeed._ops import fp_quantizer as fp_quantizer_op
from opkiln.deepspeed._ops import quantizer as quantizer_op
from opkiln.deepspeed._ops.fp_quantizer import selective_dequantize
from opkiln.deepspeed._ops.quantizer import (
    Symmetric,
    dequantize,
    ds_quantize_fp32,
    loco_swizzle_quant,
    quantized_reduction,
)
from opkiln.ops._quantize import FLOAT_FORMATS
from opkiln.selftest._check import Check, Checks

_GROUPS = 6
# The sizes give several row groups in a warp, several warps in a row group, and unaligned groups.
_CASES = [(torch.float16, 48), (torch.bfloat16, 2560), (torch.float32, 301)]


def _integers(bits: int, size: int) -> Tensor:
    """Each group has the lowest code, and so a step of one."""
    values = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (_GROUPS, size)).double()
    values[:, 3] = -(2 ** (bits - 1))
    return values


def _floats(name: str, size: int) -> Tensor:
    """Each group has the largest code, and so a scale of one."""
    format = FLOAT_FORMATS[name]
    top, steps = 2 ** (format.exponent_bits - 1), 2**format.mantissa_bits
    mantissas = 1 + torch.randint(steps, (_GROUPS, size)).double() / steps
    values: Tensor = mantissas * 2.0 ** torch.randint(2 - top, top + 1, mantissas.shape).double()
    values[:, 3] = (2 - 1 / steps) * 2.0**top
    return values.copysign(torch.randn(values.shape))


def quantize(device: torch.device) -> Checks:
    for (dtype, size), format in itertools.product(_CASES, ["int8", "int4", *FLOAT_FORMATS]):
        exact = (
            _floats(format, size) if format in FLOAT_FORMATS else _integers(int(format[3]), size)
        )
        exact /= 4  # The largest e5m2 is too large for float16.
        quantized = ops.quantize(exact.to(dtype).to(device, copy=True), format)
        name = f"{format} of {size} {str(dtype).removeprefix('torch.')}"
        yield Check(name, ops.dequantize(quantized), exact, 1e-9)


def quantizer(device: torch.device) -> Checks:
    symmetric = Symmetric
    for bits in (8, 4):
        exact = _integers(bits, 48)
        values = exact.half().to(device, copy=True)
        error = torch.zeros(exact.shape).half().to(device, copy=True)
        codes, params = loco_swizzle_quant(values, error, 0.5, _GROUPS, bits, symmetric, 1, 3, 2)
        codes, params = quantized_reduction(codes, params, _GROUPS, 3, bits, symmetric, 2)
        actual = dequantize(codes, params, 3, bits, symmetric)
        # The first device's part has the even groups, and the second's the odd ones.
        yield Check(
            f"quantizer, sum of {bits} bits", actual, (exact[0::2] + exact[1::2]).flatten(), 1.01
        )
        yield Check(f"quantizer, error of {bits} bits", error, 0 * exact, 1e-3)

        packed = torch.randint(256, (_GROUPS, 24), dtype=torch.uint8)
        unpacked = packed if bits == 8 else torch.stack([packed // 16, packed % 16], -1).flatten(1)
        scales, minima = (
            torch.full([_GROUPS], v).half().to(device, copy=True) for v in (4.0, -3.0)
        )
        decode = getattr(quantizer_op, f"dequantize_int{bits}_to_half_experimental")
        actual = decode(packed.to(device, copy=True), scales, minima, *unpacked.shape)
        yield Check(f"quantizer, {bits} unsigned bits", actual, unpacked.double() / 4 - 3)

    exact = _integers(5, 301)
    noisy = exact + torch.rand(exact.shape) * 0.4
    noisy[:, 3] = exact[:, 3]
    values = noisy.float().to(device, copy=True)
    yield Check("quantizer, in place", ds_quantize_fp32(values, _GROUPS, 5), exact, 1e-4)


def fp_quantizer(device: torch.device) -> Checks:
    exact = _floats("e3m2", 40)
    values = exact.bfloat16().to(device, copy=True)
    stored = fp_quantizer_op.quantize(
        values.new_empty((_GROUPS, 34), dtype=torch.uint8), values, 40, 0, 6, 2
    )
    chosen, output = torch.tensor([2, 0], dtype=torch.int32), values.new_empty(2, 2, 40)
    selective_dequantize(output, stored, chosen.to(device, copy=True), 40, 2, 3)
    yield Check("fp_quantizer", output, exact.view(3, 2, 40)[chosen])
