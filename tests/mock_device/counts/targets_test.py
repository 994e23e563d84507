"""How FP6 and decoding wait for memory, as counted on AMD's machine code.

Each count is the difference between a longer and a shorter run, which leaves only the main loop.
"""

import os

import pytest
import torch

import opkiln.nn
from opkiln.ops import _decode
from tests.mock_device.counts import command

pytestmark = pytest.mark.parametrize(
    "architecture", os.environ["OPKILN_TEST_ARCHITECTURES"].split()
)

# These multiply bfloat16 with plain FMAs, which the interpreter cannot tell from other arithmetic.
WITHOUT_MATRIX_CORES = ["gfx906", "gfx1030"]
PANEL, HEAD_SIZE = 64, 128


def added_by_doubling(architecture, kernel, run, size):
    longer = command.count(architecture, kernel, lambda: run(2 * size))
    return longer.totals - command.count(architecture, kernel, lambda: run(size)).totals


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_panel_of_fp6_takes_one_trip_that_products_overlap(architecture, dtype):
    def run(features):
        layer = opkiln.nn.FP6Linear.from_linear(torch.nn.Linear(features, PANEL))
        layer(torch.randn(16, features).to(getattr(torch, dtype)))

    panels = 16  # That is at least one for each wave.
    added = added_by_doubling(architecture, f"fp6_linear_{dtype}", run, panels * PANEL)
    assert added["round_trips"] == panels
    if dtype == "float16" or architecture not in WITHOUT_MATRIX_CORES:
        assert added["overlapped_trips"] == panels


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
