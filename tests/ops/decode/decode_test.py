"""Attention with a cache: the kernel for one token, torch for several, and the cache's growth."""

import copy
import itertools
import math
import random

import pytest
import torch

from opkiln._core import planning
from opkiln.ops import _rope
from opkiln.ops._decode import kv_cache
from opkiln.ops._decode.api import AttentionConfig, attend
from opkiln.ops._decode.kv_cache import KVCache
from tests.support.tensors import DTYPES, assert_launched


def turned(heads, columns, is_interleaved):
    """Takes [sequences, heads, tokens, size], and turns each pair as a complex number."""
    if not columns:
        return heads
    order = torch.arange(columns)
    order = order if is_interleaved else order.view(2, -1).t().flatten()
    pairs = torch.view_as_complex(heads[..., order].unflatten(-1, (-1, 2)).contiguous())
    speeds = 10000.0 ** (-torch.arange(0, columns, 2).double() / columns)
    angles = torch.arange(heads.size(2))[:, None] * speeds
    result = heads.clone()
    result[..., order] = torch.view_as_real(pairs * (1j * angles).exp()).flatten(-2)
    return result


def formula(packed, heads, bias, columns=0, is_interleaved=False):
    """Returns the context, the keys and the values of whole sequences."""
    parts = packed.double().unflatten(2, (heads.queries + 2 * heads.keys, -1)).transpose(1, 2)
    query, key, value = parts.split([heads.queries, heads.keys, heads.keys], 1)
    query, key = (turned(each, columns, is_interleaved) for each in (query, key))
    owners = torch.arange(heads.queries) * heads.keys // heads.queries
    scores = query @ key[:, owners].mT * heads.scale + bias
    back = torch.arange(packed.size(1))[:, None] - torch.arange(packed.size(1))
    scores = scores.masked_fill((back < 0) | (back >= (heads.window or math.inf)), -math.inf)
    return (scores.softmax(-1) @ value[:, owners]).transpose(1, 2).flatten(2), key, value


def step(packed, heads, past, mask=None, columns=0, is_interleaved=False, limit=10**9):
    cache = kv_cache.extend_cache(past, packed, heads.cache_shape(packed), limit)
    length, rotation = cache.keys.size(2), None
    if columns:
        positions = torch.arange(length - packed.size(1), length, device=packed.device)
        rotation = _rope.tables_at(positions[None], columns, 10000.0, is_interleaved)
    return attend(packed, heads, mask, rotation, cache), cache


def assert_close(actual, exact):
    assert actual.shape == exact.shape
    error = (actual.cpu().double() - exact).norm() / exact.norm()
    assert error < torch.finfo(actual.dtype).eps + 2e-5  # The angles are in float32.


def cases():
    generator = random.Random(0)
    sizes = [2, 7, 8, 20, 32, 64, 80, 128, 200, 256]
    for size, dtype in itertools.product(sizes, DTYPES):
        group, key_heads = generator.choice([(1, 2), (3, 1), (2, 2)])
        window = generator.choice([None, None, 1, 5])
        heads = AttentionConfig(group * key_heads, key_heads, size**-0.5, True, window)
        rotary = generator.choice([0, 2, size // 2 * 2]), generator.random() < 0.5
        mask_dtype = generator.choice([None, torch.bool, torch.int64, *DTYPES])
        yield size, dtype, heads, rotary, mask_dtype, generator.choice([1, 9, 70, 150])


@pytest.mark.parametrize(("size", "dtype", "heads", "rotary", "mask_dtype", "prompt"), [*cases()])
def test_a_prompt_and_then_tokens(gpu, size, dtype, heads, rotary, mask_dtype, prompt):
    length = prompt + 5
    packed = torch.randn(2, length, (heads.queries + 2 * heads.keys) * size).to(dtype)
    mask, bias = None, 0.0
    if mask_dtype in DTYPES:
        mask = bias = torch.randn(2, heads.queries, 1, length).to(mask_dtype)
    elif mask_dtype is not None and heads.window is None:
        mask = (torch.rand(2, length) < 0.7).index_fill(1, torch.tensor(0), True).to(mask_dtype)
        bias = mask.double().log()[:, None, None]
    expected = formula(packed, heads, bias, *rotary)

    cache, contexts = None, []
    for start, end in itertools.pairwise([0, prompt, prompt + 1, prompt + 2, prompt + 4, length]):
        seen = None if mask is None else gpu.on_gpu(mask)[..., :end]
        context, cache = step(gpu.on_gpu(packed)[:, start:end], heads, cache, seen, *rotary)
        contexts.append(context)
    for actual, exact in zip((torch.cat(contexts, 1), *cache), expected, strict=True):
        assert_close(actual, exact)
    assert_close(contexts[-1], expected[0][:, -1:])
    assert_launched(gpu, f"decode_{str(dtype).removeprefix('torch.')}")


def test_a_prompt_in_16_bits_runs_the_kernels_of_attention(gpu):
    heads, packed = AttentionConfig(4, 2, 0.25, True, 9), torch.randn(2, 40, 8 * 16).half()
    context, _ = step(gpu.on_gpu(packed), heads, None)
    assert_close(context, formula(packed, heads, 0.0)[0])
    assert_launched(gpu, "attention_forward_float16_16")


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_past_with_large_scores(put, dtype):
    heads, past = AttentionConfig(1, 1, 3.0, True), torch.randn(2, 1, 1, 5000, 16).to(dtype)
    token = torch.randn(1, 1, 48).to(dtype)
    context, _ = step(put(token), heads, KVCache(*put(past)))
    query, key, value = token.double().chunk(3, -1)
    keys, values = (
        torch.cat([old[0], new], 1) for old, new in zip(past, (key, value), strict=True)
    )
    assert_close(context, (3 * query @ keys.mT).softmax(-1) @ values)


@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_every_head_size_turns_at_both_wave_sizes(put, size):
    tokens, cache = put(torch.eye(size)[0].repeat(1, 2, 3)), None
    for token in tokens.split(1, 1):
        _, cache = step(token, AttentionConfig(1, 1, 1.0, True), cache, columns=size)
    expected = torch.zeros(size).index_put(
        (torch.tensor([0, size // 2]),), torch.tensor([0.5403, 0.8415])
    )
    torch.testing.assert_close(cache.keys[0, 0, 1].cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min, False])
def test_padding_that_sees_nothing_spreads_no_nan(gpu, hidden):
    heads, packed = AttentionConfig(1, 1, 1.0, True), gpu.on_gpu(torch.randn(2, 4, 24))
    is_shown = torch.tensor([[False, False, True, True], [False] * 4])
    mask = gpu.on_gpu(is_shown if hidden is False else torch.zeros(2, 4).where(is_shown, hidden))
    prompt, cache = step(packed[:, :3], heads, None, mask[:, :3])
    token, _ = step(packed[:, 3:], heads, cache, mask)
    assert prompt.isfinite().all()
    assert token.isfinite().all()
    assert_close(token[:1], formula(packed[:1, 2:].cpu(), heads, 0.0)[0][:, 1:])


@pytest.mark.launches_nothing
def test_heads_too_large_for_the_kernel_go_to_torch(gpu):
    heads, packed = AttentionConfig(1, 1, 0.1, True), torch.randn(1, 3, 3 * 264)
    _, cache = step(gpu.on_gpu(packed[:, :2]), heads, None)
    context, _ = step(gpu.on_gpu(packed[:, 2:]), heads, cache)
    assert_close(context, formula(packed, heads, 0.0)[0][:, 2:])


def test_the_cache_is_sized_by_need_and_seldom_moves(gpu):
    heads, cache, storages = AttentionConfig(1, 1, 1.0, True), None, []
    packed = gpu.on_gpu(torch.randn(1, 400, 24))
    for token in packed.split(1, 1):
        _, cache = step(token, heads, cache)
        storages.append(cache.keys.untyped_storage())
    assert len({each.data_ptr() for each in storages}) <= 7
    assert storages[-1].nbytes() <= 1.25 * 2 * 400 * 8 * 4
    assert torch.equal(cache.values[0, 0], packed[0, :, 16:])


@pytest.mark.parametrize("window", [None, 20])
def test_one_plan_serves_every_length(gpu, window):
    heads, cache, counts = AttentionConfig(4, 2, 1.0, True, window), None, []
    for length, token in enumerate(gpu.on_gpu(torch.randn(2, 90, 64)).split(1, 1), 1):
        mask = gpu.on_gpu(torch.zeros(2, 1, 1, length))
        _, cache = step(token, heads, cache, mask, columns=8)
        counts.append(planning.count_plans())
    # The window has filled and the cache has moved. Only the step that fills a buffer to its end
    # differs, as those views are contiguous.
    assert counts[0] == counts[63]
    assert counts[-1] == counts[64] <= counts[0] + 1


def test_only_one_of_two_threads_gets_the_room(gpu, monkeypatch):
    """The second thread runs when the first has found the room, and has yet to make its views."""
    heads, tokens = AttentionConfig(1, 1, 1.0, True), gpu.on_gpu(torch.randn(1, 3, 24))
    _, past = step(tokens[:, :1], heads, None)
    make_views, caches = kv_cache._newest_views, []

    def interrupted(*arguments):
        monkeypatch.setattr(kv_cache, "_newest_views", make_views)
        caches.append(step(tokens[:, 2:], heads, past)[1])
        return make_views(*arguments)

    monkeypatch.setattr(kv_cache, "_newest_views", interrupted)
    caches.append(step(tokens[:, 1:2], heads, past)[1])
    assert torch.equal(caches[0].values[0, 0], tokens[0, ::2, 16:])
    assert torch.equal(caches[1].values[0, 0], tokens[0, :2, 16:])


@pytest.mark.parametrize("branch", [lambda cache: cache, copy.deepcopy])
def test_two_continuations_of_one_past_do_not_meet(gpu, branch):
    heads, tokens = AttentionConfig(1, 1, 1.0, True), gpu.on_gpu(torch.randn(1, 3, 24))
    with torch.inference_mode():
        _, past = step(tokens[:, :1], heads, None)
    other = branch(past)
    _, first = step(tokens[:, 1:], heads, past)
    _, second = step(tokens[:, 2:], heads, other)
    assert torch.equal(first.values[0, 0], tokens[0, :, 16:])
    assert torch.equal(second.values[0, 0], tokens[0, ::2, 16:])


def test_what_does_not_fit_is_refused_and_the_past_stays_whole(gpu):
    heads, token = AttentionConfig(2, 1, 1.0, True), gpu.on_gpu(torch.randn(2, 1, 32))
    _, past = step(token, heads, None)
    with pytest.raises(RuntimeError, match="2 tokens, and max_out_tokens is 1"):
        step(token, heads, past, limit=1)
    with pytest.raises(ValueError, match="another batch or model"):
        step(token[:1], heads, past)
    with pytest.raises(ValueError, match=r"attention_mask must broadcast .* \(2, 2, 1, 2\)"):
        step(token, heads, past, token.new_zeros(2, 1))
    with pytest.raises(ValueError, match="rotary_dim must be at most the head size of 8"):
        step(token, heads, past, columns=10)
    with pytest.raises(ValueError, match=r"4 \* head size"):
        step(token[..., 1:], heads, past)
    with pytest.raises(ValueError, match="attention_mask must be on GPU 0"):
        step(token, heads, past, gpu.on_host(torch.zeros(2, 2)))
    assert torch.equal(step(token, heads, past)[1].values[:, 0], token[..., 24:].expand(2, 2, 8))


@pytest.mark.launches_nothing
def test_a_cache_that_is_lazily_negated_keeps_its_signs(gpu):
    like, shape = gpu.on_gpu(torch.ones(1)), (1, 2, 3, 8)
    keys, values = (each.fill_(1) for each in kv_cache.extend_cache(None, like, shape, 100))
    longer = kv_cache.extend_cache(KVCache(torch._neg_view(keys), values), like, shape, 100)
    assert not longer.keys.is_neg()  # A kernel reads the memory.
    assert [each[:, :, :3].unique().item() for each in longer] == [-1, 1]
