"""The main loops of FP6 and decoding, as counted on AMD's machine code.

Each count is the difference between a longer and a shorter run, which leaves only the main loop.
"""

import os

import pytest
import torch

import opkiln.nn
from opkiln.ops import _decode
from tests.mock_device.counts import command

ARCHITECTURES = os.environ["OPKILN_TEST_ARCHITECTURES"].split()

PANEL, HEAD_SIZE = 64, 128

FP6_PANELS = 32  # That is at least two for each wave, whose loop takes them in pairs.
FP6_PRODUCTS = FP6_PANELS * (PANEL // 16) ** 2
FP6_DTYPES = ["float16", "bfloat16"]
# The most instructions of the vector unit for a product, in each of those dtypes.
FP6_VALU = {
    "gfx906": (41, 46),
    "gfx908": (5.75, 11.5),
    "gfx90a": (6.5, 10),
    "gfx942": (4, 10),
    "gfx950": (4, 10),
    "gfx1030": (82, 91),
    "gfx1100": (13, 25),
    "gfx1201": (9.25, 21.5),
}
# The same for fewer than 16 tokens, which cost less only without matrix cores.
FP6_VALU_BY_TOKENS = {
    ("gfx906", 2): (10, 15),
    ("gfx906", 8): (22, 27),
    ("gfx1030", 2): (20, 26),
    ("gfx1030", 8): (44, 50),
}
FP6_SHUFFLING = ["gfx906", "gfx1030", "gfx1100"]


def added_by_doubling(architecture, kernel, run, size):
    """Returns the totals, and the instructions by class."""
    longer = command.count(architecture, kernel, lambda: run(2 * size))
    shorter = command.count(architecture, kernel, lambda: run(size))
    return (longer.totals + longer.classes) - (shorter.totals + shorter.classes)


def fp6_loop(architecture, dtype, tokens):
    def run(features):
        layer = opkiln.nn.FP6Linear.from_linear(torch.nn.Linear(features, PANEL))
        layer(torch.randn(tokens, features).to(getattr(torch, dtype)))

    return added_by_doubling(architecture, f"fp6_linear_{dtype}", run, FP6_PANELS * PANEL)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", FP6_DTYPES)
def test_a_panel_of_fp6_takes_one_trip_and_little_of_the_vector_unit(architecture, dtype):
    added = fp6_loop(architecture, dtype, 16)
    assert added["round_trips"] == added["overlapped_trips"] == FP6_PANELS
    assert added["VALU"] / FP6_PRODUCTS <= FP6_VALU[architecture][FP6_DTYPES.index(dtype)]
    assert added["LDS"] / FP6_PRODUCTS <= (8 if architecture in FP6_SHUFFLING else 0)


@pytest.mark.parametrize(("architecture", "tokens"), FP6_VALU_BY_TOKENS)
@pytest.mark.parametrize("dtype", FP6_DTYPES)
def test_without_matrix_cores_fewer_tokens_take_less_arithmetic(architecture, dtype, tokens):
    limit = FP6_VALU_BY_TOKENS[architecture, tokens][FP6_DTYPES.index(dtype)]
    added = fp6_loop(architecture, dtype, tokens)
    assert added["round_trips"] == FP6_PANELS
    assert added["VALU"] / FP6_PRODUCTS <= limit


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("mask_dtype", [None, "bool", "float16", "bfloat16", "float32"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_decoding_has_128_bytes_a_lane_in_flight(architecture, dtype, mask_dtype):
    def run(cached):
        token = torch.randn(1, 1, 3 * HEAD_SIZE).to(getattr(torch, dtype))
        heads = _decode.AttentionConfig(1, 1, HEAD_SIZE**-0.5)
        past = _decode.KVCache(*torch.randn(2, 1, 1, cached, HEAD_SIZE).to(token.dtype))
        cache = _decode.extend_cache(past, token, heads.cache_shape(token), cached + 1)
        mask = mask_dtype and torch.ones(1, cached + 1, dtype=getattr(torch, mask_dtype))
        _decode.attend(token, heads, mask, None, cache)

    added = added_by_doubling(architecture, f"decode_{dtype}", run, 128)
    assert added["bytes_in_flight"] / added["round_trips"] >= 128
