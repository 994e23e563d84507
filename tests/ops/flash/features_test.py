"""Each option of flash attention against float64, on a GPU and on the host.

Here every call takes the portable main loop. warpgroups_test.py repeats them for Hopper's.
"""

import random

import pytest
import torch

from opkiln._core import planning
from opkiln.ops import _flash
from opkiln.ops._attention import warpgroups
from tests.support import flash, tensors
from tests.support.flash import CAUSAL, HALVES, integers

HALF, BRAIN = HALVES


# On some GPUs, heads of 64 have kernels of their own for the calls that use few options.
@pytest.fixture(params=[16, 64, 128])
def size(request):
    return request.param


@pytest.fixture
def small():
    """The head size of the tests that take only one."""
    return 16


@pytest.fixture
def shortest_for_warpgroups():
    return 2**28


@pytest.fixture(autouse=True)
def main_loop(shortest_for_warpgroups, monkeypatch):
    monkeypatch.setattr(warpgroups, "SHORTEST", shortest_for_warpgroups)
    planning.forget()
    yield
    planning.forget()


@pytest.mark.parametrize("is_top_left", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(5, 130), (130, 61)])
def test_either_alignment_of_a_causal_mask(put, size, is_top_left, queries, keys):
    given = flash.random(HALF, queries, keys, size)
    actual = flash.check(put, *given, window=CAUSAL, is_top_left=is_top_left)
    if is_top_left:
        assert not actual["key"][:, queries:].any()
        assert not actual["value"][:, queries:].any()
    else:
        assert not actual["output"][:, : max(queries - keys, 0)].any()


@pytest.mark.parametrize("window", [(1, 0), (64, 0), (3, 65), (20, None), (2**40, 2**28 - 1)])
def test_a_window(put, size, window):
    flash.check(put, *flash.random(BRAIN, 129, 140, size), window=window)


def test_a_window_of_one_key_copies_its_value(put, size):
    query, key, value = flash.random(HALF, 70, 131, size)
    output, _ = _flash.attention(put(query), put(key), put(value), window=(0, 0))
    assert torch.equal(output.cpu(), value[:, -70:])


@pytest.mark.parametrize("key_heads", [1, 2])
def test_grouped_heads(put, size, key_heads):
    flash.check(put, *flash.random(BRAIN, 9, 11, size, batch=2, heads=6, key_heads=key_heads))


@pytest.mark.parametrize(
    ("size", "value_size"),
    [(1, 3), (8, 8), (13, 13), (24, 64), (64, 16), (96, 96), (128, 128), (192, 128), (255, 256)],
)
def test_any_head_sizes(put, size, value_size):
    given = flash.random(HALVES[size % 2], 19, 35, size, value_size=value_size)
    flash.check(put, *given, window=CAUSAL)


@pytest.mark.parametrize("scale", [-0.2, 0.0, 1e-50, 1.5])
def test_any_scale(put, size, scale):
    flash.check(put, *flash.random(HALF, 20, 70, size), scale=scale, window=CAUSAL)


@pytest.mark.parametrize("scale", [3.0, 1e3, 1e9])
def test_huge_scores_pick_one_value(put, size, scale):
    """Each query has one key that is its own direction, and every other row stays ordinary."""
    _, key, value = flash.random(BRAIN, 0, 200, size)
    key = torch.nn.functional.normalize(key.float(), dim=-1).to(BRAIN)
    picks = torch.randperm(200)[:70]
    query, grad = key[:, picks] * 100, torch.randn(1, 70, 1, size).to(BRAIN)
    query[:, ::2] /= 100 * scale
    leaves = [put(each).requires_grad_() for each in (query, key, value)]
    output, _ = _flash.attention(*leaves, scale=scale)
    exact = value.double().requires_grad_()
    weights = (query[0, :, 0].double() @ key[0, :, 0].double().T * scale).softmax(-1)
    expected = (weights @ exact[0, :, 0])[None, :, None]
    results = [
        [each, *torch.autograd.grad(each, leaf, grad.to(each))]
        for each, leaf in ((output, leaves[2]), (expected, exact))
    ]
    torch.testing.assert_close(
        *results, rtol=0.02, atol=0.02, check_dtype=False, check_device=False
    )


@pytest.mark.parametrize("queries", [4, 16])
def test_huge_scores_that_tie_share_their_weight(gpu, size, queries):
    query, key, value = flash.random(HALF, queries, 20, size)
    query, key, value = map(gpu.on_gpu, (query.fill_(30_000), key.fill_(30_000), value))
    output, _ = _flash.attention(query, key, value.requires_grad_())
    (grad,) = torch.autograd.grad(output, value, torch.ones_like(output))
    torch.testing.assert_close(grad, torch.full_like(grad, queries / 20), rtol=2e-3, atol=0)


def test_a_huge_sink_takes_everything(gpu, small):
    given = [gpu.on_gpu(each) for each in flash.random(HALF, 20, 20, small)]
    sinks = gpu.on_gpu(torch.tensor([3e38])).requires_grad_()
    output, _ = _flash.attention(*given, sinks=sinks)
    assert not output.any()
    assert not torch.autograd.grad(output, sinks, torch.ones_like(output))[0].any()


def test_packed_sequences_with_long_and_short_panels(put, size):
    offsets = integers(0, 700, 705, 705, 850, 900)
    given = flash.random(HALF, 900, 900, size)
    flash.check(put, *given, window=CAUSAL, query_offsets=offsets, key_offsets=offsets)


def test_tiny_weights_keep_their_keys_gradient_in_float16(gpu, size):
    """One key leads by 16, so the others' weights are subnormal. Only the loss scale lifts them."""
    query, key, value = flash.random(HALF, 40, 70, size)
    query[..., 0], key[..., 0], key[:, 0, :, 0] = 4 * size**0.5, 0, 4
    given, grad = {"query": query, "key": key, "value": value}, 256 * torch.randn_like(query)
    actual = flash.results(_flash.attention, flash.mapped(gpu.on_gpu, given), gpu.on_gpu(grad))
    exact = flash.results(flash.formula, flash.widened(given), grad)["key"][:, 1:]
    assert (actual["key"][:, 1:].cpu() - exact).norm() < 2e-3 * exact.norm()


def test_keys_past_the_end_stay_hidden(put, size):
    """Every true score is far below the zero that such a key would get."""
    query, key, value = flash.random(HALF, 5, 70, size)
    query[..., 0], key[..., 0] = 20, -20
    flash.check(put, query, key, value)


@pytest.mark.parametrize("window", [(None, None), CAUSAL, (7, 2)])
def test_packed_sequences_that_are_empty_or_leave_rows_out(put, size, window):
    """The second has no queries, the third no keys and the fourth neither."""
    offsets = {
        "query_offsets": integers(2, 69, 69, 72, 72, 73, 90),
        "key_offsets": integers(3, 73, 78, 78, 78, 144, 150),
    }
    query, key, value = flash.random(HALF, 95, 155, size)
    query[:, :2] = query[:, 90:] = torch.nan
    for each in (key, value):
        each[:, :3] = each[:, 150:] = torch.nan
    actual = flash.check(put, query, key, value, window=window, **offsets)
    for name in ("output", "query"):
        assert not actual[name][:, [0, 1, 69, 70, 71, 90, 94]].any()
    for name in ("key", "value"):
        assert not actual[name][:, [0, 2, 73, 77, 150, 154]].any()


def test_more_packed_sequences_than_a_wave_has_lanes(put, small):
    offsets = torch.randint(0, 3, (70,)).cumsum(0).int()
    given = flash.random(BRAIN, offsets[-1], offsets[-1], small)
    flash.check(put, *given, query_offsets=offsets, key_offsets=offsets)


def test_each_packed_sequence_has_its_own_slopes_and_dropout(put, small):
    flash.check(
        put,
        *flash.random(BRAIN, 30, 45, small, heads=2),
        query_offsets=integers(0, 7, 7, 30),
        key_offsets=integers(0, 20, 25, 45),
        slopes=torch.rand(3, 2),
        dropout=0.5,
        seed=torch.tensor([7]),
    )


def test_offsets_beyond_the_tensors_stop_at_their_ends(put, size):
    given = [*map(put, flash.random(HALF, 20, 20, size))]
    outputs = [
        _flash.attention(*given, query_offsets=put(offsets), key_offsets=put(offsets))
        for offsets in (integers(-5, 9, 2**31 - 1), integers(0, 9, 20))
    ]
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


@pytest.mark.parametrize(("softcap", "scale"), [(1.0, 1.0), (50.0, None), (0.5, 30.0)])
def test_a_soft_cap(put, softcap, scale, small):
    flash.check(
        put, *flash.random(HALF, 20, 70, small), softcap=softcap, scale=scale, window=CAUSAL
    )


@pytest.mark.parametrize(
    ("shape", "window", "is_top_left"),
    [((2,), CAUSAL, False), ((2, 2), (None, None), False), ((2,), (None, None), True)],
)
def test_alibi(put, shape, window, is_top_left, small):
    given = flash.random(BRAIN, 20, 70, small, batch=2, heads=2)
    flash.check(put, *given, slopes=torch.rand(shape) / 4, window=window, is_top_left=is_top_left)


@pytest.mark.parametrize("dtype", tensors.DTYPES)
def test_sinks_and_their_gradient(put, dtype, small):
    """The first queries see nothing but their sink."""
    sinks, given = (
        (2 * torch.randn(8)).to(dtype),
        flash.random(BRAIN, 12, 9, small, heads=8, key_heads=2),
    )
    actual = flash.check(put, *given, sinks=sinks, window=CAUSAL)
    assert not actual["output"][:, :3].any()


def test_the_sinks_gradient_adds_up_over_batches_and_tiles(put):
    flash.check(put, *flash.random(HALF, 66, 4, 8, batch=2, heads=8), sinks=torch.randn(8))


def test_a_sink_may_take_nothing_or_everything(put):
    given = [*map(put, flash.random(HALF, 5, 9, heads=2))]
    output, lse = _flash.attention(*given, sinks=put(torch.tensor([-torch.inf, 1000.0])))
    torch.testing.assert_close(output[:, :, 0], _flash.attention(*given)[0][:, :, 0])
    assert not output[:, :, 1].any()
    flash.assert_lse(lse[:, 1], torch.full((1, 5), 1000.0).double())


@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 70, 131), (2, 9, 11)])
def test_dropout_drops_what_its_mask_says_in_both_passes(put, batch, queries, keys, small):
    given = flash.random(HALF, queries, keys, small, batch=batch, heads=2 * batch, key_heads=batch)
    flash.check(put, *given, dropout=0.3, seed=torch.tensor([0x1234_5678_9ABC_DEF0]))


@pytest.mark.launches_nothing
def test_dropout_masks_keep_their_share_and_are_unrelated(gpu):
    masks = [_flash.dropout_mask(torch.tensor([seed]), 0.25, 2, 2, 100, 100) for seed in (0, 1)]
    rows = torch.cat(masks).view(8, -1).double()
    assert (rows.mean(1) - 0.75).abs().max() < 0.02
    assert (rows.corrcoef() - torch.eye(8)).abs().max() < 0.04


def test_a_dropout_of_one_leaves_zeros(put, small):
    query, key, value = map(put, flash.random(HALF, 5, 9, small))
    given = {"query": query, "key": key, "value": value, "dropout": 1.0}
    actual = flash.results(_flash.attention, given, query)
    assert not any(actual[name].any() for name in ("output", "query", "key", "value"))


def test_a_nan_reaches_its_own_head_and_no_other(put, size):
    query, key, value = flash.random(BRAIN, 20, 20, size, batch=2, heads=2)
    key[1, 3, 0, 2] = torch.nan
    output, _ = _flash.attention(put(query), put(key), put(value))
    assert output.isnan().sum((1, 3)).tolist() == [[0, 0], [20 * size, 0]]


def test_a_deterministic_backward_pass_gives_the_same_bits_twice(gpu, size):
    given = flash.random(BRAIN, 40, 260, size, heads=2, key_heads=1)

    def run():
        torch.manual_seed(1)
        return flash.check(gpu.on_gpu, *given, deterministic=True)

    torch.testing.assert_close(run(), run(), rtol=0, atol=0)


def test_the_backward_pass_may_take_the_keys_in_parts(put, size):
    query, key, value = flash.random(HALF, 20, 90, size)
    given, grad = {"query": query, "key": key, "value": value}, torch.randn_like(query)
    output, lse = _flash.attention(**flash.mapped(put, given))
    first, second = (
        _flash.attention_backward(*map(put, (grad, query, *part)), output, lse)
        for part in zip(key.split(70, 1), value.split(70, 1), strict=True)
    )
    actual = first[0] + second[0], *(torch.cat([first[at], second[at]], 1) for at in (1, 2))
    exact, torchs = (flash.results(flash.formula, x, grad) for x in (flash.widened(given), given))
    for name, ours in zip(given, actual, strict=True):
        tensors.assert_accurate(ours, exact[name], torchs[name])


def test_views_of_one_projection(put, size):
    packed = put(torch.randn(2, 20, 3, 2, size).half())
    views = packed.unbind(2)
    actual = _flash.attention(*views, window=CAUSAL)
    expected = _flash.attention(*(each.contiguous() for each in views), window=CAUSAL)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(16))
def test_any_shape_layout_and_options(put, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    dtype, batch, key_heads = choose.choice(HALVES), choose.randint(1, 2), choose.randint(1, 2)
    queries, keys, heads = choose.randint(2, 70), choose.randint(8, 70), choose.choice([2, 4])
    size = choose.choice([choose.randint(4, 40), 16, 64])
    options = {
        "window": (choose.choice([None, 5, 30]), choose.choice([None, 0, 9])),
        "is_top_left": True,
        "mask": choose.choice([torch.randn(queries, keys), torch.rand(batch, 1, 1, keys) < 0.7]),
        "slopes": torch.rand(batch, heads) / 4,
        "softcap": 2.0,
        "deterministic": True,
    }
    flash.check(
        lambda tensor: tensors.laid_out(put(tensor), choose.choice(tensors.LAYOUTS)),
        *flash.random(dtype, queries, keys, size, batch=batch, heads=heads, key_heads=key_heads),
        **{name: value for name, value in options.items() if choose.random() < 0.4},
    )


@pytest.mark.parametrize(("queries", "is_top_left"), [(1, False), (3, False), (3, True)])
def test_few_queries_without_gradients(put, size, queries, is_top_left):
    """These may go to the kernels that split the keys among blocks."""
    given = flash.random(BRAIN, queries, 300, size, heads=4, key_heads=2)
    options = {"window": CAUSAL, "is_top_left": is_top_left}
    flash.check_sequences(*_flash.attention(*map(put, given), **options), *given, **options)
