import dataclasses
import io
import math
from pathlib import Path

import pytest
import torch

from opkiln import ops
from tests.support import codes, tensors
from tests.support.codes import FLOATS, FORMATS
from tests.support.tensors import DTYPES, laid_out

MODES = [(format, True) for format in FORMATS] + [("int8", False), ("int4", False)]
each_mode = pytest.mark.parametrize(("format", "symmetric"), MODES)


def round_trip(x, format, symmetric, **options):
    return ops.dequantize(ops.quantize(x, format, symmetric=symmetric), **options).cpu()


def check(x, quantized, symmetric):
    groups, format = x.reshape(-1, quantized.group_size), quantized.format
    data, scales = quantized.codes.cpu(), quantized.scales.cpu()
    if format in FLOATS:
        table = codes.float_table(format)
        assert torch.equal(scales, groups.float().abs().amax(1, keepdim=True) / table.max().float())
        numbers = codes.float_codes(data, format, quantized.group_size)
        assert torch.equal(data, codes.float_bytes(numbers, format))  # The padding is zeros.
        codes.assert_nearest(groups, numbers, scales, table)
        values = (table[numbers] * scales).float().to(x.dtype)
    else:
        numbers, params = codes.integer_codes(groups, int(format[3]), symmetric)
        assert torch.equal(scales, params)
        assert torch.equal(data, codes.integer_bytes(numbers, int(format[3])))
        values = codes.integer_values(numbers, params, x.dtype)
    assert torch.equal(ops.dequantize(quantized).cpu(), values.view(x.shape))


@each_mode
def test_random_shapes_strides_and_dtypes(put, format, symmetric):
    for case, (shape, dtype, layouts) in enumerate(
        tensors.random_cases(24, len(format) + symmetric)
    ):
        x = (torch.randn(shape) * 10 ** (case % 5 - 2) + case % 3).to(dtype)
        size = math.gcd(x.numel(), 120) if case % 3 == 0 else None
        placed = laid_out(put(x), next(layouts))
        check(x, ops.quantize(placed, format, group_size=size, symmetric=symmetric), symmetric)


@pytest.mark.parametrize("format", ["int4", "e3m2"])
@pytest.mark.parametrize("size", [32768, 32776, 70001])
def test_long_groups(put, format, size):
    x = torch.randn(2, size).half()
    check(x, ops.quantize(put(x), format), True)


@pytest.mark.parametrize("format", FLOATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_code_decodes_to_its_value_and_back(put, format, dtype):
    values = codes.float_table(format)[None] / 4  # The scale lets float16 hold the largest e5m2.
    data = codes.float_bytes(torch.arange(values.numel())[None], format)
    scales = put(torch.tensor([[0.25]]))
    decoded = ops.dequantize(
        ops.Quantized(put(data), scales, format, values.numel(), values.shape, dtype)
    )
    assert torch.equal(decoded.cpu().double(), values)
    assert torch.equal(decoded.cpu().signbit(), values.signbit())
    assert torch.equal(ops.quantize(decoded, format).codes.cpu(), data)


@pytest.mark.parametrize("format", FLOATS)
def test_between_every_two_codes(put, format):
    table = codes.float_table(format).float()
    ladder = table[: len(table) // 2]
    ties = (ladder[1:] + ladder[:-1]) / 2
    x = torch.cat([ladder[-1:], ties * (1 - 2**-14), ties, -ties])
    expected = torch.cat([ladder[-1:], ladder[:-1], ladder[1:], -ladder[1:]])
    assert torch.equal(round_trip(put(x), format, True), expected)


@each_mode
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_zero_tiny_constant_and_huge_groups(put, format, symmetric, dtype):
    huge = torch.finfo(dtype).max
    x = torch.tensor([0.0, 1e-39, 5.0, huge, -huge, huge]).to(dtype)[:, None].repeat(1, 128)
    x[5, ::2] = -huge
    decoded = round_trip(put(x), format, symmetric).double()
    assert decoded.isfinite().all()
    assert (decoded[0] == 0).all()
    assert (decoded[1].abs() <= 2e-39).all()
    precision = {"int8": 2**-7, "int4": 2**-3}.get(format, 2**-22)
    torch.testing.assert_close(decoded[2:], x[2:].double(), rtol=1.05 * precision, atol=0)


@each_mode
@pytest.mark.parametrize("size", [64, 2560, 61])
def test_a_nan_or_an_infinity_takes_its_group_and_no_other(put, format, symmetric, size):
    x = torch.randn(7, size).half()
    x[1, 0], x[3, size // 2], x[5, -1] = math.nan, math.inf, -math.inf
    decoded = round_trip(put(x), format, symmetric)
    assert decoded[1::2].isnan().all()
    assert torch.equal(decoded[::2], round_trip(put(x[::2]), format, symmetric))


@each_mode
def test_the_host_and_the_gpu_write_the_same_bytes(gpu, format, symmetric):
    x = torch.randn(9, 256).bfloat16()
    x[0], x[1], x[2, 3], x[3, 4] = 0, 1e-39, math.nan, math.inf
    first, second = (
        ops.quantize(put(x), format, symmetric=symmetric) for put in (gpu.on_gpu, gpu.on_host)
    )
    assert torch.equal(first.codes.cpu(), second.codes)
    assert torch.equal(first.scales.cpu().view(torch.int32), second.scales.view(torch.int32))
    stem = f"encode_fp{codes.float_bits(format)}" if format in FLOATS else f"encode_{format}"
    tensors.assert_launched(gpu, f"{stem}_bfloat16")


def test_scalars_parameters_and_another_dtype(put):
    quantized = ops.quantize(torch.nn.Parameter(put(torch.tensor(-3.0))))
    decoded = ops.dequantize(quantized, dtype=torch.float16)
    assert (decoded.item(), decoded.shape, decoded.dtype) == (-3, (), torch.float16)
    assert not decoded.requires_grad


@pytest.mark.launches_nothing
@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
@pytest.mark.parametrize("format", ["int4", "e4m3"])
def test_empty(gpu, shape, format):
    assert round_trip(gpu.on_gpu(torch.ones(shape)), format, True).shape == shape


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_it_saves_and_loads_with_weights_only(gpu):
    quantized = ops.quantize(gpu.on_gpu(torch.randn(4, 6, 8).half()), "e3m2", group_size=16)
    loaded = saved_and_loaded({"weight": quantized.to("cpu")})["weight"].to(gpu.device)
    assert (loaded.format, loaded.group_size, loaded.shape) == ("e3m2", 16, (4, 6, 8))
    assert torch.equal(ops.dequantize(loaded), ops.dequantize(quantized))


def test_what_version_1_saved_still_decodes(put):
    saved = torch.load(Path(__file__).parent / "quantized" / "1.pt", weights_only=True)
    assert [(each.format, each.scales.size(1) == 1) for each, _ in saved] == MODES
    for quantized, expected in saved:
        placed = dataclasses.replace(
            quantized, codes=put(quantized.codes), scales=put(quantized.scales)
        )
        assert torch.equal(ops.dequantize(placed).cpu(), expected)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("version", 2, "has version 2, and this opkiln reads 1"),
        ("shape", (4, 16), "are not those of 8 groups of 8 in int8"),
        ("format", "e2m1", "are not those of"),
        ("format", "nf4", "format must be one of"),
        ("group_size", 0, "group_size must divide"),
    ],
)
def test_a_file_that_does_not_add_up_is_refused(gpu, field, value, message):
    quantized = ops.quantize(gpu.on_host(torch.ones(4, 8)))
    vars(quantized)[field] = value
    with pytest.raises(ValueError, match=message):
        saved_and_loaded(quantized)


@pytest.mark.launches_nothing
def test_bad_arguments(gpu):
    x = gpu.on_gpu(torch.ones(3, 8))
    for call, error, message in [
        (lambda: ops.quantize(x, "fp8"), ValueError, "format must be one of int8, int4, e4m7"),
        (lambda: ops.quantize(x, group_size=5), ValueError, "must divide the 24 elements"),
        (lambda: ops.quantize(x, group_size=4.0), ValueError, "group_size"),
        (lambda: ops.quantize(x, "e4m3", symmetric=False), ValueError, "is for int8 and int4"),
        (lambda: ops.quantize(x.double()), TypeError, "input must be float32"),
        (lambda: ops.dequantize(x), TypeError, r"what quantize\(\) returns"),
    ]:
        with pytest.raises(error, match=message):
            call()
