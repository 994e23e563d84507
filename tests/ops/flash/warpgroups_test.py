"""Hopper's main loop against float64: the tests of features_test.py, and its own edges.

choice_test.py shows which calls take it. On any other GPU, these are further tests of the
portable loop.
"""

import pytest
import torch

from opkiln import ops
from opkiln.ops import _flash
from opkiln.ops._attention import warpgroups
from tests.ops.flash.features_test import *  # noqa: F403
from tests.support import attention, flash
from tests.support.flash import CAUSAL, integers

HALF, BRAIN = flash.HALVES


@pytest.fixture
def shortest_for_warpgroups():
    return 0


@pytest.fixture(params=[32, 64, 128])
def size(request):
    return request.param


@pytest.fixture
def small():
    return 40  # Smaller heads have dropout, soft caps and ALiBi only on the portable loop.


@pytest.mark.parametrize(
    ("dtype", "size", "value_size"), [(BRAIN, 64, 64), (HALF, 40, 24), (BRAIN, 72, 128)], ids=str
)
def test_every_option_at_once(gpu, dtype, size, value_size):
    flash.check(
        gpu.on_gpu,
        *flash.random(dtype, 200, 270, size, heads=2, key_heads=1, value_size=value_size),
        window=(150, 2),
        mask=torch.randn(200, 270).to(dtype),
        slopes=torch.tensor([0.02, 0.1]),
        sinks=torch.randn(2),
        softcap=3.0,
        dropout=0.25,
        seed=torch.tensor([2**40 + 5]),
    )


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize(
    "shape", [(3, 1, 1, 70), (1, 1, 130, 70), (1, 2, 130, 70), (3, 1, 130, 70)]
)
def test_the_gradient_of_a_mask_that_is_shared(gpu, size, shape):
    given = flash.random(HALF, 130, 70, size, batch=3, heads=2, key_heads=1)
    flash.check(gpu.on_gpu, *given, mask=torch.randn(shape).half(), window=(30, 70))


def test_a_pair_bias_sums_over_more_sequences_than_a_ring_holds(gpu):
    shapes = [(1, 23, 66, 2, 32)] * 3 + [(1, 23, 1, 1, 66), (1, 1, 2, 66, 66)]

    def ours(query, key, value, mask, pair):
        return ops.evoformer_attention(query, key, value, mask_bias=mask, pair_bias=pair)

    inputs = [torch.randn(shape).to(BRAIN) for shape in shapes]
    attention.check(gpu.on_gpu, ours, attention.plain_evoformer, inputs)


@pytest.mark.parametrize(("size", "block_size"), [(64, 64), (64, 16), (128, 48)])
def test_a_layout_with_long_and_empty_lists(gpu, size, block_size):
    layout = torch.rand(2, -(-200 // block_size), -(-390 // block_size)) < 0.4
    layout[0, 0], layout[0, 1], layout[1, :, 0] = True, False, False
    allowed = attention.spread(layout, block_size, 200, 390)
    attention.check(
        gpu.on_gpu,
        lambda *given: ops.block_sparse_attention(*given, gpu.on_gpu(layout), block_size),
        lambda *given: attention.plain(*given, allowed=allowed),
        [torch.randn(1, 2, length, size).to(HALF) for length in (200, 390, 390)],
    )


@pytest.mark.parametrize("size", [64, 128])
def test_a_peak_that_keeps_rising_fades_the_output(gpu, size):
    query, key, value = flash.random(BRAIN, 70, 520, size)
    query[..., 0], key[0, :, 0, 0] = size**0.5, torch.arange(520) / 8
    flash.check(gpu.on_gpu, query, key, value)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_packed_sequence_never_reads_the_nans_of_its_neighbours(gpu, size, deterministic):
    offsets = gpu.on_gpu(integers(0, 37, 110, 250))
    clean = [*flash.random(HALF, 250, 250, size), torch.randn(1, 250, 1, size).half()]
    spoiled = [each.clone() for each in clean]
    for each in spoiled:
        each[:, :37] = each[:, 110:] = torch.nan

    def middle(*tensors):
        def call(*given):
            options = {"query_offsets": offsets, "key_offsets": offsets}
            return _flash.attention(*given, **options, deterministic=deterministic)[0]

        *inputs, grad = map(gpu.on_gpu, tensors)
        return [each[:, 37:110] for each in attention.with_gradients(call, inputs, grad)]

    torch.testing.assert_close(middle(*spoiled), middle(*clean))


@pytest.mark.parametrize("size", [64, 128])
def test_keys_that_are_expanded_over_the_batch_and_the_heads(gpu, size):
    query = gpu.on_gpu(torch.randn(2, 70, 3, size).half())
    views = [gpu.on_gpu(torch.randn(1, 90, 1, size).half()).expand(2, -1, 3, -1) for _ in "kv"]
    expected = _flash.attention(query, *(each.contiguous() for each in views))
    torch.testing.assert_close(_flash.attention(query, *views), expected, rtol=0, atol=0)


@pytest.mark.parametrize("window", [(None, None), CAUSAL])
def test_tall_panels(gpu, monkeypatch, window):
    monkeypatch.setattr(warpgroups, "SHORTEST_FOR_TALL_PANELS", 0)
    monkeypatch.setattr(warpgroups, "TALL_ROWS_PER_PROCESSOR", 0)
    flash.check(gpu.on_gpu, *flash.random(BRAIN, 530, 330, 64, heads=2), window=window)


def test_rows_and_keys_that_masks_hide(gpu, size):
    mask, key_mask = torch.rand(2, 1, 70, 140) < 0.7, torch.rand(2, 140) < 0.7
    mask[:, :, 3], key_mask[1, :70] = False, False
    given = flash.random(BRAIN, 70, 140, size, batch=2)
    actual = flash.check(gpu.on_gpu, *given, mask=mask, key_mask=key_mask)
    assert not actual["output"][:, 3].any()
    assert not actual["value"][1, :70].any()


@pytest.mark.real_gpu  # The mock's graphs do not replay torch's ops, which zero the counters.
def test_each_replay_of_a_graph_takes_all_the_places_again(gpu):
    given = [*map(gpu.on_gpu, flash.random(HALF, 70, 70, 64, heads=512))]

    def run():
        output, lse = _flash.attention(*given, window=CAUSAL)
        options = {"window": CAUSAL, "deterministic": True}
        return output, *_flash.attention_backward(given[0], *given, output, lse, **options)

    run()
    with gpu.capture() as replay:
        results = run()
    for _ in range(2):
        given[0].mul_(-1.5)
        replay()
        torch.testing.assert_close(results, run(), rtol=0, atol=0)
