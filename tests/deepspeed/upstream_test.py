"""Our quantizers beside DeepSpeed's own, which it builds here with this machine's toolkit."""

import importlib
import itertools

import pytest
import torch

from opkiln.deepspeed._ops import fp_quantizer, quantizer
from tests.support.codes import FLOATS, float_bits

pytestmark = pytest.mark.real_gpu


def own_build(name, builder):
    module = importlib.import_module(f"deepspeed.ops.op_builder.{name}")
    own = getattr(module, builder)().jit_load(verbose=False)
    assert own.__file__.endswith(".so")
    return own


def everything(op, names, x, bits, kind):
    """Calls each of the functions that the installed release has. Returns all that they wrote."""
    groups, size = x.shape
    kind = getattr(op, kind)
    stored = op.quantize(x, groups, bits, kind)
    swizzled = op.swizzle_quant(x, groups, bits, kind, 2, 2, 4)
    unsigned = getattr(op, f"dequantize_int{bits}_to_half_experimental")
    scales, minima = x[:, 0].abs() + 9, x[:, 1].clone()
    results = {
        "quantize": stored,
        "dequantize": [op.dequantize(*stored, groups, bits, kind)],
        "swizzle_quant": swizzled,
        "unsigned": [unsigned(stored[0].view(torch.uint8), scales, minima, groups, size)],
    }
    if kind == op.Symmetric:  # With offsets, DeepSpeed's reduction reads the wrong parameters.
        results["reduction"] = op.quantized_reduction(*swizzled, groups, groups // 4, bits, kind, 4)
    if "loco_swizzle_quant" in names and kind == op.Symmetric:
        first, second = x.flip(0) / 8, x[: groups // 4] / 8
        sent = op.loco_swizzle_quant(x, first, 0.8, groups, bits, kind, 1, 2, 4)
        reduced = op.loco_quantized_reduction(
            *sent, second, 0.8, groups, groups // 4, bits, kind, 4
        )
        results |= {"loco": [*sent, first], "loco reduction": [*reduced, second]}
    if "ds_quantize_fp16" in names:
        results["fake"] = [op.ds_quantize_fp16(x.clone(), groups, bits)]
        results["fake with offsets"] = [
            op.ds_quantize_asym_fp16(x.clone(), groups, bits),
            op.ds_quantize_asym_fp32(x.float(), groups, bits),
        ]
    return results


def test_integers_byte_for_byte(gpu):
    own = own_build("quantizer", "QuantizerBuilder")
    assert {name for name in dir(own) if not name.startswith("_")} <= set(quantizer.__all__)
    cases = itertools.product([256, 1024, 2048, 8000, 16384], [8, 4], ["Symmetric", "Asymmetric"])
    for size, bits, kind in cases:
        x = gpu.on_gpu((torch.randn(256, size) * 10 ** (5 * torch.rand(256, 1) - 4)).half())
        x[0] = 0
        ours, theirs = (everything(op, dir(own), x, bits, kind) for op in (quantizer, own))
        for name in ours:
            for a, b in zip(ours[name], theirs[name], strict=True):
                assert (a.dtype, a.shape) == (b.dtype, b.shape), name
                assert torch.equal(a.view(torch.uint8), b.view(torch.uint8)), (
                    name,
                    size,
                    bits,
                    kind,
                )


@pytest.mark.parametrize("format", FLOATS)
def test_floats_stored_by_either_decode_alike_in_both(gpu, format):
    own = own_build("fp_quantizer", "FPQuantizerBuilder")
    (exponent_bits, mantissa_bits), bits = FLOATS[format], float_bits(format)
    x = gpu.on_gpu((torch.randn(64, 512) * 2.0 ** torch.randint(-16, 1, (64, 512))).bfloat16())
    for encoder in (fp_quantizer, own):
        stored = x.new_ones((64, 64 * bits + 4), dtype=torch.uint8)
        encoder.quantize(stored, x, 512, False, bits, mantissa_bits)
        ours, theirs = torch.empty_like(x), torch.empty_like(x)
        fp_quantizer.dequantize(ours, stored, 512, mantissa_bits, exponent_bits)
        own.dequantize(theirs, stored, 512, mantissa_bits, exponent_bits)
        assert torch.equal(ours, theirs)
        assert (ours - x).abs().max() <= x.abs().max() * 2.0 ** -(mantissa_bits + 1)
