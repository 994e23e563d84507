"""Each kernel of flash attention against float64. This runs on each family of matrix instructions.

Tile shapes differ by head size, so each size has a case. features_test.py has the options' edges.
"""

import pytest
import torch

from tests.support import flash
from tests.support.flash import CAUSAL, integers

HALF, BRAIN = flash.HALVES


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "size", "window"),
    [
        (HALF, 131, 131, 8, CAUSAL),
        (BRAIN, 67, 133, 32, (None, None)),
        (HALF, 133, 70, 64, CAUSAL),
        (BRAIN, 70, 131, 128, (40, 3)),
        (HALF, 33, 66, 256, CAUSAL),
    ],
    ids=str,
)
def test_each_head_size(gpu, dtype, queries, keys, size, window):
    flash.check(gpu.on_gpu, *flash.random(dtype, queries, keys, size), window=window)


@pytest.mark.parametrize(
    ("dtype", "size", "value_size"), [(BRAIN, 16, 16), (HALF, 40, 24), (BRAIN, 72, 136)], ids=str
)
def test_every_option_at_once(gpu, dtype, size, value_size):
    flash.check(
        gpu.on_gpu,
        *flash.random(dtype, 20, 70, size, heads=2, key_heads=1, value_size=value_size),
        window=(55, 2),
        mask=torch.randn(20, 70).to(dtype),
        slopes=torch.tensor([0.02, 0.1]),
        softcap=3.0,
        dropout=0.25,
        seed=torch.tensor([2**40 + 5]),
    )


def test_packed_sequences_of_grouped_heads(gpu):
    offsets = {"query_offsets": integers(1, 4, 4, 70), "key_offsets": integers(0, 9, 12, 78)}
    given = flash.random(BRAIN, 72, 80, 64, heads=2, key_heads=1)
    flash.check(gpu.on_gpu, *given, window=CAUSAL, **offsets)


def test_sinks_and_a_bool_mask(gpu):
    mask = torch.rand(8, 5, 9) < 0.6
    mask[:, 2] = False
    flash.check(gpu.on_gpu, *flash.random(HALF, 5, 9, heads=8), mask=mask, sinks=torch.randn(8))


@pytest.mark.parametrize(
    ("dtype", "size", "page_size", "splits"),
    [(HALF, 24, None, 1), (BRAIN, 128, 16, 2), (HALF, 256, None, 2)],
    ids=str,
)
def test_a_cache(gpu, dtype, size, page_size, splits):
    lengths, query = [135, 3], torch.randn(2, 2, 3, size).to(dtype)
    caches = flash.caches(dtype, lengths, 144, size)
    flash.check_cache(gpu.on_gpu, query, *caches, lengths, page_size, splits, window=CAUSAL)
