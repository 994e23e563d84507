"""The `fp_quantizer` op, in the formats of DeepSpeed before 0.20 and since."""

import sys
from types import SimpleNamespace

import pytest
import torch

from opkiln._core import planning
from opkiln.deepspeed._ops import fp_quantizer as op
from tests.support import codes, tensors
from tests.support.codes import FLOATS
from tests.support.tensors import DTYPES, laid_out

each_format = pytest.mark.parametrize("format", FLOATS)


@pytest.fixture(params=["0.19.9", "0.20.2"])
def table(request, format, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", SimpleNamespace(__version__=request.param))
    planning.forget()  # Plans take it that a process has one DeepSpeed.
    yield codes.float_table(format, subnormals=request.param == "0.20.2")
    planning.forget()


def encode(x, format, *, stochastic=False):
    size, bits = x.size(-1), codes.float_bits(format)
    out = x.new_ones((x.numel() // size, (size * bits + 7) // 8 + 4), dtype=torch.uint8)
    assert op.quantize(out, x, size, stochastic, bits, FLOATS[format][1]) is out
    return out


def decode(stored, format, like):
    op.dequantize(like, stored, like.size(-1), *reversed(FLOATS[format]))
    return like.cpu()


@each_format
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_code(put, format, table, dtype):
    data = codes.float_bytes(torch.arange(len(table)), format)
    stored = torch.cat([data, torch.tensor([0.25]).view(torch.uint8)]).repeat(3, 1)
    values = decode(put(stored), format, put(torch.empty(3, len(table), dtype=dtype)))
    assert torch.equal(values.double(), table.expand(3, -1) / 4)
    assert torch.equal(encode(put(values), format).cpu(), stored)


@each_format
@pytest.mark.parametrize("size", [512, 8, 2048, 13])
def test_each_value_gets_the_nearest_code(put, format, table, size):
    x = (torch.randn(5, size) * 2.0 ** torch.randint(-20, 1, (5, size))).bfloat16()
    x[:, 1] = 0
    stored = encode(laid_out(put(x), tensors.LAYOUTS[size % 5]), format).cpu()
    scales = stored[:, -4:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    assert torch.equal(scales, x.float().abs().amax(1, True) / table.max().float())
    numbers = codes.float_codes(stored[:, :-4], format, size)
    codes.assert_nearest(x, numbers, scales, table)
    values = decode(laid_out(put(stored), "offset"), format, laid_out(put(x * 0), "strided"))
    assert torch.equal(values, (table[numbers] * scales).float().bfloat16())


@each_format
def test_zero_tiny_and_constant_groups(put, format, table):
    x = torch.tensor([[0.0], [1e-39], [5.0], [torch.inf]]).bfloat16().repeat(1, 128)
    zeros, tiny, fives, infinite = decode(encode(put(x), format), format, put(x))
    assert (zeros == 0).all()
    assert (tiny.abs() < 1e-38).all()
    assert (fives == 5).all()
    assert infinite.isnan().all()


@each_format
def test_stochastic_rounding_is_unbiased_down_to_zero(put, format, table):
    ladder, draws = table[: len(table) // 2].float(), 6000
    row = torch.tensor([1.0, 0.93, -0.41, 0.07]) * ladder[-1]
    row = torch.cat([row, torch.tensor([0.0, 0.3, -0.7, 1.4]) * ladder[ladder > 0][0]])
    x = put(row.repeat(draws, 1))
    values = decode(encode(x, format, stochastic=True), format, x.clone()).double()

    ordered = table.unique()
    above = torch.searchsorted(ordered, row.double())
    high = ordered[above]
    low = torch.where(high == row, high, ordered[above - 1])
    assert ((values == low) | (values == high)).all()
    deviation = ((high - row) * (row - low) / draws).sqrt()
    assert ((values.mean(0) - row).abs() <= 4 * deviation).all()
    assert not torch.equal(*(encode(x, format, stochastic=True) for _ in range(2)))


def test_older_releases_ask_for_12_bits_with_the_counts_swapped(put):
    x = put(torch.randn(2, 16).bfloat16())
    stored = encode(x, "e4m7")
    assert torch.equal(op.quantize(torch.zeros_like(stored), x, 16, False, 12, 4), stored)
    op.dequantize(swapped := torch.empty_like(x), stored, 16, 4, 7)
    assert torch.equal(swapped.cpu(), decode(stored, "e4m7", x))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_chosen_slices_and_those_that_are_not_there(put, dtype):
    x = put(torch.randn(4, 3, 32).bfloat16())
    stored = encode(x, "e4m3")
    chosen = put(torch.tensor([3, 0, 3, 4, -1, torch.iinfo(dtype).max // 2 + 1], dtype=dtype))
    op.selective_dequantize(output := x.new_zeros(6, 3, 32), stored, chosen, 32, 3, 4)
    assert torch.equal(output[:3].cpu(), decode(stored, "e4m3", x)[[3, 0, 3]])
    assert output[3:].isnan().all()
    op.selective_dequantize(output, stored[:0], chosen, 32, 3, 4)
    assert output.isnan().all()


@pytest.mark.launches_nothing
def test_scales_are_a_view(gpu):
    scales = gpu.on_gpu(torch.tensor([[1.5, 0], [2.5, 0]]))
    view = op.get_scales(scales.view(torch.uint8), 2)
    scales += 1
    assert view.tolist() == [[2.5], [3.5]]
    assert op.get_scales(laid_out(scales.view(torch.uint8), "offset"), 1).tolist() == [[2.5]]


@pytest.mark.launches_nothing
def test_bad_arguments(gpu):
    x, stored = gpu.on_gpu(torch.ones(4, 8)), gpu.on_gpu(torch.ones(4, 12, dtype=torch.uint8))
    for function, arguments, message in [
        (op.quantize, (stored, x, 8, 0, 8, 4), "must be one of e4m7, .*, not e3m4"),
        (op.quantize, (stored, x, 5, 0, 8, 3), "group_size must divide the 32 values"),
        (op.quantize, (stored[:3], x, 8, 0, 8, 3), "out must have 4 rows of 12 bytes"),
        (op.dequantize, (x, stored, 8, 2, 3), "val_q must have 4 rows of 10 bytes"),
        (op.selective_dequantize, (x, stored, stored[0, :3].int(), 8, 3, 4), "divides the 4"),
        (op.get_scales, (stored, 5), "must have 5 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments)
