"""Attention over a dense or paged cache, and what it writes there."""

import pytest
import torch

from opkiln.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.flash_attn import reference
from tests.support.tensors import assert_accurate

HEADS, KEY_HEADS, SIZE, CAPACITY, PAGE = 4, 2, 32, 24, 8
LENGTHS = [13, 4]
TABLE = [[5, 0, 3], [2, 6, 1]]


def randn(*shape):
    return torch.randn(*shape, SIZE).half()


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_attends(results, qs, ks, vs, join=torch.stack, **options):
    exact, lses = reference.each_sequence(
        *([each.double() for each in part] for part in (qs, ks, vs)), **options
    )
    torchs, _ = reference.each_sequence(qs, ks, vs, **options)
    assert_accurate(results[0], join(exact), join(torchs))
    if len(results) > 1:
        reference.assert_lse(results[1], torch.stack(lses))


def run(put, *tensors, **options):
    """Returns the results, and the two caches as they then are."""
    tensors = [*map(put, tensors)]
    options = reference.placed(put, options)
    results = flash_attn_with_kvcache(*tensors, **options, return_softmax_lse=True)
    return results, [each.cpu() for each in tensors[1:3]]


@pytest.mark.parametrize("lengths", [None, 7, 0, LENGTHS], ids=str)
def test_reading(put, lengths):
    q, *caches = randn(2, 1, HEADS), randn(2, CAPACITY, KEY_HEADS), randn(2, CAPACITY, KEY_HEADS)
    is_list = isinstance(lengths, list)
    results, after = run(put, q, *caches, cache_seqlens=int32(lengths) if is_list else lengths)
    ends = lengths if is_list else [lengths] * 2
    assert_attends(results, q, *([each[at, : ends[at]] for at in range(2)] for each in caches))
    assert all(map(torch.equal, after, caches))


@pytest.mark.parametrize("num_splits", [0, 3])
def test_appending_to_chosen_rows_with_every_option(put, num_splits):
    q, new = randn(2, 3, HEADS), [randn(2, 3, KEY_HEADS) for _ in range(2)]
    caches, rows, starts = [randn(3, CAPACITY, KEY_HEADS) for _ in range(2)], [2, 0], [11, 1]
    options = {"softmax_scale": 0.3, "causal": True, "window_size": (5, 9), "softcap": 2.0}
    options |= {"alibi_slopes": torch.rand(2, HEADS), "s_aux": torch.randn(HEADS).half()}
    results, after = run(
        put,
        q,
        *caches,
        *new,
        cache_seqlens=int32(LENGTHS),
        cache_batch_idx=int32(rows),
        cache_leftpad=int32(starts),
        num_splits=num_splits,
        **options,
    )
    for cache, appended in zip(caches, new, strict=True):
        for at, length in enumerate(LENGTHS):
            cache[rows[at], length : length + 3] = appended[at]
    assert all(map(torch.equal, after, caches))
    seen = ([each[rows[at], starts[at] : LENGTHS[at] + 3] for at in range(2)] for each in caches)
    assert_attends(results, q, *seen, **options)


@pytest.mark.parametrize(("causal", "interleaved"), [(True, False), (False, True)])
def test_appending_rotated_keys_to_pages(put, causal, interleaved):
    q, k, v = randn(2, 5, HEADS), randn(2, 5, KEY_HEADS), randn(2, 5, KEY_HEADS)
    caches, table = [randn(7, PAGE, KEY_HEADS) for _ in range(2)], torch.tensor(TABLE)
    cos, sin = reference.tables(CAPACITY, 8, torch.float16)
    results, after = run(
        put,
        q,
        *caches,
        k,
        v,
        cos,
        sin,
        cache_seqlens=int32(LENGTHS),
        block_table=table.int(),
        causal=causal,
        rotary_interleaved=interleaved,
    )
    positions = torch.tensor(LENGTHS)[:, None] + torch.arange(5)
    slots = table.gather(1, positions // PAGE), positions % PAGE
    caches[0][slots], caches[1][slots] = reference.rotated(k, cos, sin, positions, interleaved), v
    torch.testing.assert_close(after[0], caches[0])
    assert torch.equal(after[1], caches[1])
    q = reference.rotated(q, cos, sin, positions if causal else positions[:, :1], interleaved)
    seen = ([each[table[at]].flatten(0, 1)[: LENGTHS[at] + 5] for at in range(2)] for each in after)
    assert_attends(results[:1], q, *seen, causal=causal)


def test_a_padded_row_writes_nothing(put):
    """transformers pads a batch for decoding with rows of page -1 and length -1."""
    q, new = randn(2, 1, HEADS), [randn(2, 1, KEY_HEADS) for _ in range(2)]
    caches, table = [randn(2, PAGE, KEY_HEADS) for _ in range(2)], int32([[0], [-1]])
    (output, _), after = run(put, q, *caches, *new, cache_seqlens=int32([3, -1]), block_table=table)
    for cache, appended in zip(caches, new, strict=True):
        cache[0, 3] = appended[0, 0]
    assert all(map(torch.equal, after, caches))
    assert_attends([output[:1]], q[:1], *(each[:1, :4] for each in caches))


def test_packed_queries_read_pages_and_have_no_gradient(put):
    q, caches = randn(9, HEADS), [randn(7, PAGE, KEY_HEADS) for _ in range(2)]
    offsets = (put(reference.offsets(each)) for each in ([7, 2], LENGTHS))
    output = flash_attn_varlen_func(
        put(q).requires_grad_(),
        *map(put, caches),
        *offsets,
        7,
        13,
        causal=True,
        block_table=put(int32(TABLE)),
    )
    seen = ([each[TABLE[at]].flatten(0, 1)[: LENGTHS[at]] for at in range(2)] for each in caches)
    assert_attends([output], q.split([7, 2]), *seen, join=torch.cat, causal=True)
    with pytest.raises(NotImplementedError, match="block_table has no backward pass"):
        output.sum().backward()


def test_a_step_compiles_to_one_graph(gpu):
    q, *rest = randn(2, 1, HEADS), *(randn(2, rows, KEY_HEADS) for rows in (9, 9, 1, 1))
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    for length in (3, 4, 5):  # From the second call on, the compiler makes the length a symbol.
        results = []
        for function in (flash_attn_with_kvcache, compiled):
            tensors = [*map(gpu.on_gpu, (q, *rest))]
            results.append([function(*tensors, cache_seqlens=length), *tensors[1:3]])
        torch.testing.assert_close(*results, rtol=0, atol=0)
