import math
import struct
from pathlib import Path

import pytest
import torch

from opkiln import _code_objects, _placement
from tests.support import kernels

THREADS = 256
HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def probe(gpu, name, values, dtype=torch.float32):
    source = values.to(gpu.device)
    result = torch.empty_like(source, dtype=dtype)
    arguments = struct.pack("PP", source.data_ptr(), result.data_ptr())
    family = Path(__file__).with_name("probe")
    kernels.launch(family, name, source, source.numel() // THREADS, THREADS, arguments)
    return result.cpu()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def random_floats():
    """Of every exponent, denormals and NaNs among them."""
    return torch.randint(-(2**31), 2**31, [2**16], dtype=torch.int32).view(torch.float32)


@pytest.mark.parametrize("name", HALVES)
def test_widening_every_value(gpu, name):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(HALVES[name])
    assert_same(probe(gpu, f"widen_{name}", values), values.float())


@pytest.mark.parametrize("name", HALVES)
def test_rounding_is_to_nearest_even(gpu, name):
    exact = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(HALVES[name]).double()
    ties = ((exact + exact.roll(1)) / 2).float()
    beside_ties = [ties.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf)]
    widest_nans = torch.tensor([-1, 2**31 - 1] * 128, dtype=torch.int32).view(torch.float32)
    values = torch.cat([exact.float(), ties, *beside_ties, widest_nans, random_floats()])
    assert_same(probe(gpu, f"round_to_{name}", values, HALVES[name]), values.to(HALVES[name]))


def test_square_root_is_correctly_rounded(gpu):
    values = random_floats()
    assert_same(probe(gpu, "square_root", values), values.double().sqrt().float())


def test_exp_minus_one(gpu):
    values = -torch.logspace(-12, 3, 1024)
    values[-1] = -math.inf
    actual = probe(gpu, "exp_minus_one", values).double()
    torch.testing.assert_close(actual, values.double().expm1(), rtol=2**-22, atol=0)


def test_powers_of_two_keep_denormals(gpu):
    values = torch.linspace(-150, 127, 1024)
    values[0] = -math.inf
    actual = probe(gpu, "power_of_two", values).double()
    torch.testing.assert_close(actual, values.double().exp2(), rtol=2**-22, atol=2**-149)


def test_the_quick_reciprocal(gpu):
    values = torch.logspace(-37, 37, 1024)
    actual = probe(gpu, "reciprocal", values).double()
    torch.testing.assert_close(actual, 1 / values.double(), rtol=2**-22, atol=0)


def test_reductions(gpu):
    values = torch.randint(-100, 100, [5, THREADS]).float()
    architecture = _placement.placement(values.to(gpu.device)).device.architecture
    waves = values.view(-1, _code_objects.manifest().architectures[architecture].wave_size)
    sums = values.sum(1, keepdim=True).expand_as(values)
    assert_same(probe(gpu, "wave_sum", waves), waves.sum(1, keepdim=True).expand_as(waves))
    assert_same(probe(gpu, "block_sum", values), sums)
    assert_same(probe(gpu, "block_sum_twice", values), sums * (THREADS + 1))
