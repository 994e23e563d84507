"""The `quantizer` op, against its definition. upstream_test.py compares it with DeepSpeed's own."""

import math

import pytest
import torch

from opkiln.deepspeed._ops import quantizer as op
from tests.support import codes, tensors
from tests.support.tensors import DTYPES, laid_out

each_mode = pytest.mark.parametrize(("bits", "kind"), [(8, 0), (4, 0), (8, 1), (4, 1)])


@pytest.fixture(autouse=True)
def _exact_division(monkeypatch):
    monkeypatch.setattr(op.codec, "has_fast_math", lambda place: False)


def encoded(values, groups, bits, kind):
    """Returns the flat bytes, the parameters and the float16 that they decode to."""
    numbers, params = codes.integer_codes(values.reshape(groups, -1), bits, kind == 0)
    data = codes.integer_bytes(numbers.flatten(), bits).view(torch.int8)
    return data, params, codes.integer_values(numbers, params, torch.float16)


def assert_stored(actual, expected):
    assert torch.equal(actual[0].cpu().flatten(), expected[0])
    assert torch.equal(actual[1].cpu(), expected[1])


def test_a_worked_example(put):
    data, params = op.quantize(put(torch.tensor([[1.0, -2, 0.375, 2]]).half()), 1, 4, op.Symmetric)
    assert (data.view(torch.uint8).tolist(), params.tolist()) == ([[0x48, 0x27]], [[0.25]])
    assert op.dequantize(data, params, 1, 4, op.Symmetric).tolist() == [[1, -2, 0.5, 1.75]]
    assert op.QuantizationType.Asymmetric is op.Asymmetric


@each_mode
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("groups", "size"), [(3, 8), (2, 8000), (6, 1), (4, 37), (1, 40_002)])
def test_any_dtype_and_group_size(put, bits, kind, dtype, groups, size):
    x = (torch.randn(groups * size // 2, 2) + 1).to(dtype)
    expected = encoded(x, groups, bits, kind)
    stored = op.quantize(laid_out(put(x), tensors.LAYOUTS[size % 6]), groups, bits, kind)
    assert stored[0].shape == (len(x), bits // 4)
    assert_stored(stored, expected)

    data, params = (laid_out(each, "offset") for each in stored)
    assert torch.equal(op.dequantize(*stored, groups, bits, kind).cpu(), expected[2].view(x.shape))
    wide = op.dequantize_fp32(data, params, groups, bits, kind)
    assert wide.dtype == torch.float32
    assert torch.equal(wide.cpu().half(), expected[2].view(x.shape))


def test_a_gathered_weight_whose_padding_was_cut_off(put):
    data, params, decoded = encoded(torch.randn(64), 2, 8, 0)
    actual = op.dequantize(put(data[:63].view(7, 9)), put(params), 2, 8, op.Symmetric)
    assert torch.equal(actual.cpu(), decoded.flatten()[:63].view(7, 9))
    with pytest.raises(ValueError, match="groups must divide the 61 values"):
        op.dequantize(put(data[:61]), put(params), 2, 8, op.Symmetric)


def test_fake_quantization_leaves_what_is_over(put):
    x = torch.randn(5, 10)
    expected = torch.cat([op.ds_quantize_fp32(put(x.flatten()[:48]), 3, 4).cpu(), x[4, 8:]])
    assert torch.equal(op.ds_quantize_fp32(put(x), 3, 4).cpu().flatten(), expected)


def swizzled(x, stages, nodes, devices):
    return x.view(nodes, devices, stages, -1).permute(2, 1, 0, 3).reshape(x.shape)


@each_mode
@pytest.mark.parametrize("size", [64, 21])
@pytest.mark.parametrize("cluster", [(1, 2, 3), (2, 3, 2), (1, 1, 1)], ids=str)
def test_swizzling(put, bits, kind, size, cluster):
    x = torch.randn(24, size).bfloat16()
    stored = op.swizzle_quant(put(x), 24, bits, kind, *cluster)
    assert stored[0].dim() == 1
    assert_stored(stored, encoded(swizzled(x, *cluster), 24, bits, kind))


def summed(decoded, devices):
    total, *others = decoded.view(devices, -1)
    for part in others:
        total = total + part
    return total


@each_mode
@pytest.mark.parametrize(("size", "out_groups"), [(64, 4), (64, 1), (21, 2), (21, 12)])
def test_the_reduction_sums_in_float16(put, bits, kind, size, out_groups):
    data, params, decoded = encoded(torch.randn(12, size), 12, bits, kind)
    stored = op.quantized_reduction(put(data), put(params), 12, out_groups, bits, kind, 3)
    assert_stored(stored, encoded(summed(decoded, 3), out_groups, bits, kind))


def with_feedback(x, error, groups, bits, kind):
    total = (x.float() + error.view(x.shape)).to(x.dtype)
    numbers, params = codes.integer_codes(total.view(groups, -1), bits, kind == 0)
    lost = total.double() - codes.integer_values(numbers, params, x.dtype).view(x.shape)
    return encoded(total, groups, bits, kind), 0.75 * error.double() + 0.25 * lost.view(error.shape)


@each_mode
@pytest.mark.parametrize(
    "dtypes", [(torch.half,) * 2, (torch.float,) * 2, (torch.bfloat16, torch.half)], ids=str
)
def test_loco_feeds_the_error_back(put, bits, kind, dtypes):
    x, error = torch.randn(12, 42).to(dtypes[0]), (torch.randn(12, 42) / 10).to(dtypes[1])
    placed = laid_out(put(error), "strided")
    stored = op.loco_swizzle_quant(put(x), placed, 0.75, 12, bits, kind, 1, 2, 3)
    expected, new_error = with_feedback(swizzled(x, 1, 2, 3), error, 12, bits, kind)
    assert_stored(stored, expected)
    torch.testing.assert_close(placed.cpu(), new_error.to(error.dtype))

    error = error[:4].flatten()
    placed = put(error)
    stored = op.loco_quantized_reduction(*stored, placed, 0.75, 12, 4, bits, kind, 3)
    expected, new_error = with_feedback(summed(expected[2], 3), error, 4, bits, kind)
    assert_stored(stored, expected)
    torch.testing.assert_close(placed.cpu(), new_error.to(error.dtype))


def test_an_overflow_reaches_the_gradient_and_not_the_error(put):
    x, error = torch.randn(4, 16).half(), put(torch.zeros(4, 16).half())
    x[0, 3] = math.inf
    stored = op.loco_swizzle_quant(put(x), error, 0.8, 4, 4, op.Symmetric, 1, 1, 2)
    stored = op.quantized_reduction(*stored, 4, 2, 4, op.Symmetric, 2)
    gradient = op.dequantize(*stored, 2, 4, op.Symmetric).view(2, 16)
    assert gradient.isnan().all(1).tolist() == [True, False]
    assert error.isfinite().all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("size", [64, 7])
def test_unsigned_codes(put, bits, size):
    numbers = torch.randint(2**bits, (6, size))
    scales, minima = (torch.rand(6, 1) * 50 + 1).half(), torch.randn(6, 1).half()
    data = codes.integer_bytes(numbers.flatten(), bits)
    decode = getattr(op, f"dequantize_int{bits}_to_half_experimental")
    actual = decode(put(data), put(scales), put(minima), 6, size)
    assert torch.equal(actual.cpu(), numbers.half() / scales + minima)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bits", [1, 5, 8, 16])
def test_fake_quantization(put, dtype, bits):
    x = torch.randn(3, 301).to(dtype)
    wide, levels = x.float(), 2**bits
    gain = (levels / (2 * wide.abs().amax(1, True).double() + 1e-5)).float()
    expected = (wide * gain).round().clamp(-levels / 2, levels / 2 - 1) * (1 / gain)
    placed = laid_out(put(x), "transposed")
    assert op.ds_quantize_fp32(placed, 3, bits) is placed
    assert torch.equal(placed.cpu(), expected.to(dtype))

    low = wide.amin(1, True)
    step = (((wide.amax(1, True) - low).double() + 1e-5) / levels).float()
    expected = (((wide - low) * (1 / step)).double() + 0.5).floor() * step + low
    assert torch.equal(op.ds_quantize_asym_fp16(put(x), 3, bits).cpu(), expected.float().to(dtype))


@pytest.mark.parametrize("function", [op.ds_sr_quantize_fp32, op.ds_sr_quantize_asym_fp32])
def test_stochastic_fake_quantization_is_unbiased_and_seeded(put, function):
    row = torch.tensor([-8.0, 8.0, 0.1, -0.3, 2.5, -6.9, 4.0, 6.99])
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(function(put(row.repeat(4000, 2)), 4000, 4).cpu().view(-1, 8))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert (results[0] - row).abs().max() <= 1.0001
    assert (results[0].mean(0) - row)[2:].abs().max() < 4 * 0.5 / 8000**0.5


@pytest.mark.launches_nothing
def test_bad_arguments(gpu):
    x = gpu.on_gpu(torch.ones(6, 5))
    data, params = gpu.on_gpu(torch.ones(30, dtype=torch.int8)), gpu.on_gpu(torch.ones(6, 1))
    for function, arguments, message in [
        (op.quantize, (x, 4, 8, 0), "groups must divide the 30 values"),
        (op.quantize, (x, 0, 8, 0), "groups must divide"),
        (op.quantize, (x, 6, 3, 0), "num_bits must be 4 or 8"),
        (op.quantize, (x, 6, 4, 0), "last dimension must be a multiple of 2"),
        (op.quantize, (x, 6, 8, 2), "not a valid QuantizationType"),
        (op.dequantize, (data, params, 6, 8, 1), "params must have 2 for each of 6 groups"),
        (op.dequantize, (data, gpu.on_host(params), 6, 8, 0), "params must be on GPU 0"),
        (op.swizzle_quant, (x, 6, 8, 0, 1, 2, 2), "devices_per_node must divide the 6 groups"),
        (op.quantized_reduction, (data, params, 6, 1, 8, 0, 4), "devices_per_node must divide"),
        (op.loco_swizzle_quant, (x, x[0], 0.5, 6, 8, 0, 1, 1, 1), "must have 30 elements"),
        (op.ds_quantize_fp32, (x, 6, 0), "bits must be from 1 to 30"),
        (op.ds_quantize_fp32, (x[:1].expand(6, 5), 6, 8), "its elements share memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments)
