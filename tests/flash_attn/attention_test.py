"""The batched and varlen functions give each argument flash-attn's meaning."""

import functools

import pytest
import torch

from opkiln import flash_attn
from tests.flash_attn import reference

HEADS, SIZE = 4, 24
QUERY_COUNTS, KEY_COUNTS = [5, 0, 19, 3, 2], [9, 4, 19, 1, 0]
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.3},
    "window": {"window_size": (3, 1)},
    "right side": {"window_size": (-1, 2)},
    "causal window": {"causal": True, "window_size": (4, 4)},
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi_slopes": torch.linspace(0.05, 0.4, HEADS), "causal": True},
}
# With every option at once, a function that only forwards them cannot lose or swap one unseen.
TOGETHER = OPTIONS["causal"] | OPTIONS["window"] | OPTIONS["softcap"] | OPTIONS["alibi"]


def randn(*shape, dtype=torch.float16):
    return torch.randn(*shape, SIZE).to(dtype)


def batch(queries, keys, dtype=torch.float16):
    return [randn(2, *each, dtype=dtype) for each in [(queries, HEADS), (keys, 2), (keys, 2)]]


def tokens():
    return [randn(sum(QUERY_COUNTS), HEADS), randn(sum(KEY_COUNTS), 2), randn(sum(KEY_COUNTS), 2)]


def bound(function, put, *positional, **options):
    options = reference.placed(put, options)
    return lambda *tensors: function(*tensors, *positional, **options, return_attn_probs=True)


def lengths(put):
    offsets = (put(reference.offsets(each)) for each in (QUERY_COUNTS, KEY_COUNTS))
    return *offsets, max(QUERY_COUNTS), max(KEY_COUNTS)


def packed(*tensors, **options):
    return reference.packed(*tensors, QUERY_COUNTS, KEY_COUNTS, **options)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("shape", [(11, 21, torch.float16), (21, 11, torch.bfloat16)], ids=str)
def test_a_batch(put, name, shape):
    ours = bound(flash_attn.flash_attn_func, put, **OPTIONS[name])
    reference.check(put, ours, functools.partial(reference.batched, **OPTIONS[name]), batch(*shape))


@pytest.mark.parametrize("name", OPTIONS)
def test_packed_sequences(put, name):
    ours = bound(flash_attn.flash_attn_varlen_func, put, *lengths(put), **OPTIONS[name])
    reference.check(put, ours, functools.partial(packed, **OPTIONS[name]), tokens())


def test_slopes_for_each_sequence(put):
    options = {"alibi_slopes": torch.rand(len(KEY_COUNTS), HEADS)}
    ours = bound(flash_attn.flash_attn_varlen_func, put, *lengths(put), **options)
    reference.check(put, ours, functools.partial(packed, **options), tokens())


@pytest.mark.parametrize("is_packed", [False, True])
def test_sinks(put, is_packed):
    function = flash_attn.flash_attn_varlen_func if is_packed else flash_attn.flash_attn_func
    expected, rest = (packed, lengths(put)) if is_packed else (reference.batched, ())
    reference.check(
        put,
        lambda q, k, v, sinks: function(q, k, v, *rest, s_aux=sinks, return_attn_probs=True),
        lambda q, k, v, sinks: expected(q, k, v, s_aux=sinks),
        [*(tokens() if is_packed else batch(7, 9)), torch.randn(HEADS).half()],
    )


def test_stacked_batches(put):
    reference.check(
        put,
        bound(flash_attn.flash_attn_qkvpacked_func, put, **TOGETHER),
        lambda qkv: reference.batched(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], **TOGETHER),
        [randn(2, 13, 3, HEADS)],
    )
    reference.check(
        put,
        bound(flash_attn.flash_attn_kvpacked_func, put, **TOGETHER),
        lambda q, kv: reference.batched(q, kv[:, :, 0], kv[:, :, 1], **TOGETHER),
        [randn(2, 7, HEADS), randn(2, 13, 2, 1)],
    )


def test_stacked_packed_sequences(put):
    offsets, _, longest, _ = lengths(put)
    reference.check(
        put,
        bound(flash_attn.flash_attn_varlen_qkvpacked_func, put, offsets, longest, **TOGETHER),
        lambda qkv: reference.packed(*qkv.unbind(1), QUERY_COUNTS, QUERY_COUNTS, **TOGETHER),
        [randn(sum(QUERY_COUNTS), 3, HEADS)],
    )
    reference.check(
        put,
        bound(flash_attn.flash_attn_varlen_kvpacked_func, put, *lengths(put), **TOGETHER),
        lambda q, kv: packed(q, kv[:, 0], kv[:, 1], **TOGETHER),
        [randn(sum(QUERY_COUNTS), HEADS), randn(sum(KEY_COUNTS), 2, 2)],
    )


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_returned_pattern_is_what_dropout_dropped(put, is_packed):
    function = flash_attn.flash_attn_varlen_func if is_packed else flash_attn.flash_attn_func
    expected, rest = (packed, lengths(put)) if is_packed else (reference.batched, ())
    inputs, patterns = tokens() if is_packed else batch(17, 21), []

    def ours(*tensors):
        output, lse, pattern = bound(function, put, *rest, dropout_p=0.25, **TOGETHER)(*tensors)
        patterns.append(pattern.cpu())
        return output, lse

    def with_that_pattern(*tensors):
        return expected(*tensors, factors=(patterns[0] > 0).double() / 0.75, **TOGETHER)

    reference.check(put, ours, with_that_pattern, inputs)
    (pattern,) = patterns
    assert pattern.shape == (len(KEY_COUNTS) if is_packed else 2, HEADS, 128, 128)
    assert 0.15 < (pattern < 0).sum() / (pattern != 0).sum() < 0.35

    q, k = (each.double() for each in inputs[:2])
    q, k = (q[:5], k[:9]) if is_packed else (q[0], k[0])
    options = {name: each for name, each in TOGETHER.items() if name != "alibi_slopes"}
    weights = reference.scores(q, k, slopes=TOGETHER["alibi_slopes"], **options).softmax(2)
    sizes = pattern[0, :, : len(q), : len(k)].abs().double()
    torch.testing.assert_close(sizes, weights / weights.amax(2, keepdim=True), rtol=1e-3, atol=1e-6)


def test_asking_for_the_pattern_changes_nothing(put):
    inputs = [*map(put, batch(9, 9))]
    torch.manual_seed(1)
    output = flash_attn.flash_attn_func(*inputs, 0.5)
    assert not torch.equal(output, flash_attn.flash_attn_func(*inputs, 0.5))
    torch.manual_seed(1)
    assert torch.equal(output, flash_attn.flash_attn_func(*inputs, 0.5, return_attn_probs=True)[0])
    assert flash_attn.flash_attn_func(*inputs, return_attn_probs=True)[2].numel() == 0


def test_a_window_and_the_longest_lengths_may_be_tensors(put):
    inputs, (*offsets, queries, keys) = [*map(put, tokens())], lengths(put)
    attend = functools.partial(flash_attn.flash_attn_varlen_func, *inputs, *offsets)
    given = attend(torch.tensor(queries), torch.tensor(keys), window_size=torch.tensor([2, 1]))
    assert torch.equal(given, attend(queries, keys, window_size=(2, 1)))


def test_calls_compile_to_one_graph(gpu):
    packed_lengths = lengths(gpu.on_gpu)

    def model(qkv, q, k, v):
        options = {"causal": True, "window_size": (5, 0), "deterministic": True}
        return (
            flash_attn.flash_attn_qkvpacked_func(qkv, **options),
            flash_attn.flash_attn_varlen_func(q, k, v, *packed_lengths, **options),
        )

    leaves = [gpu.on_gpu(each).requires_grad_() for each in (randn(2, 9, 3, HEADS), *tokens())]
    results = []
    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        outputs = function(*leaves)
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, outputs)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
