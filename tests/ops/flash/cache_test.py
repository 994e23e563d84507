"""Attention over a dense or paged KV cache, and the append to it, against float64."""

import pytest
import torch

from opkiln.ops import _flash
from tests.support import flash, tensors
from tests.support.flash import CAUSAL, HALVES, integers

HALF, BRAIN = HALVES
dense_and_paged = pytest.mark.parametrize("page_size", [None, 16])


def queries_of(batch, queries=1, heads=2, size=16, dtype=HALF):
    return torch.randn(batch, queries, heads, size).to(dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


@dense_and_paged
@pytest.mark.parametrize("splits", [0, 1, 2, 7])
def test_any_number_of_splits(put, page_size, splits):
    lengths = [260, 0, 64, 1]
    caches = flash.caches(HALF, lengths, 272)
    output = flash.check_cache(put, queries_of(4), *caches, lengths, page_size, splits)
    assert not output[1].any()


@pytest.mark.parametrize("page_size", [1, 5, 48, 240])
def test_any_page_size(put, page_size):
    caches = flash.caches(BRAIN, [131, 70], 240)
    flash.check_cache(put, queries_of(2, dtype=BRAIN), *caches, [131, 70], page_size)


@pytest.mark.parametrize(
    ("size", "value_size"), [(5, 5), (64, 64), (72, 32), (128, 128), (24, 136), (256, 256)]
)
def test_any_head_sizes(put, size, value_size):
    caches = flash.caches(BRAIN, [70], 80, size, value_size=value_size)
    flash.check_cache(put, queries_of(1, size=size, dtype=BRAIN), *caches, [70], splits=2)


@pytest.mark.parametrize(
    ("queries", "heads", "key_heads"), [(1, 2, 2), (1, 70, 1), (5, 6, 2), (23, 3, 1), (70, 1, 1)]
)
def test_any_number_of_queries_and_heads(put, queries, heads, key_heads):
    """The second sequence may have fewer keys than queries."""
    caches = flash.caches(HALF, [135, 4], 144, key_heads=key_heads)
    flash.check_cache(put, queries_of(2, queries, heads), *caches, [135, 4], 16, 2, window=CAUSAL)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"window": (70, 0)},
        {"window": (2, 1)},
        {"scale": -0.5},
        {"softcap": 1.5},
        {"slopes": torch.tensor([0.01, 0.2])},
        {"slopes": torch.tensor([[0.01, 0.2], [0.5, 0.0], [1.0, 1.0]]), "window": CAUSAL},
        {"sinks": torch.tensor([4.0, -1.0])},
        {"sinks": torch.tensor([4.0, -1.0]).bfloat16()},
    ],
    ids=lambda options: "-".join(options),
)
def test_an_option(put, options, splits):
    caches = flash.caches(HALF, [200, 9, 0], 208)
    flash.check_cache(put, queries_of(3, 3), *caches, [200, 9, 0], splits=splits, **options)


def test_without_lengths_the_whole_cache_counts(put):
    given = flash.random(HALF, 1, 70, batch=2)
    flash.check_sequences(*_flash.attend_to_cache(*map(put, given)), *given)


@pytest.mark.parametrize("splits", [1, 2])
def test_entries_by_index_with_left_padding(put, splits):
    query, caches = queries_of(3, 2), flash.caches(HALF, [0, 150, 0, 20], 160)
    entries, begins, ends = [3, 1, 1], [3, 67, 150], [20, 150, 150]
    for cache in caches:
        cache[3, :3] = cache[1, :67] = torch.nan
    places = {"cache_index": entries, "left_padding": begins, "lengths": ends}
    options = {"window": CAUSAL, "slopes": torch.tensor([0.1, 0.01])}
    placed = flash.mapped(put, {name: integers(*each) for name, each in places.items()} | options)
    results = _flash.attend_to_cache(*map(put, (query, *caches)), **placed, splits=splits)
    spans = list(zip(entries, map(slice, begins, ends), strict=True))
    flash.check_sequences(*results, query, *([x[at] for at in spans] for x in caches), **options)


@pytest.mark.parametrize("splits", [0, 2])
def test_packed_queries_over_pages(put, splits):
    lengths, counts = [131, 5, 70, 0], [67, 0, 1, 2]
    query, caches = queries_of(1, 73), flash.caches(HALF, lengths, 144)
    (keys, table), (values, _) = (flash.paged(each, 16) for each in caches)
    output, lse = _flash.attend_to_cache(
        *map(put, (query, keys, values)),
        block_table=put(table),
        query_offsets=put(integers(0, 67, 67, 68, 70)),
        key_offsets=put(integers(0, 131, 136, 206, 206)),
        window=CAUSAL,
        splits=splits,
    )
    results = output[0, :70].split(counts), lse[0, :, :70].split(counts, 1)
    known = ([x[:length] for x, length in zip(each, lengths, strict=True)] for each in caches)
    flash.check_sequences(*results, query[0, :70].split(counts), *known, window=CAUSAL)
    assert not output[0, 70:].any()


@pytest.mark.parametrize("layout", tensors.LAYOUTS)
def test_any_layout_may_be_read(put, layout):
    def place(tensor):
        return tensors.laid_out(put(tensor), layout)

    caches = flash.caches(HALF, [20, 9], 32, key_heads=2)
    flash.check_cache(place, queries_of(2), *caches, [20, 9], 16, slopes=torch.rand(2, 2))


@pytest.mark.parametrize("page_size", [16, 64])
def test_pages_behind_the_window_may_have_been_freed(gpu, page_size):
    query, cache = queries_of(1), torch.randn(1, 192, 1, 16).half()
    pool, table = flash.paged(cache, page_size)
    freed = table.clone()
    freed[0, : 160 // page_size] = -1
    given = [gpu.on_gpu(each) for each in (query[:, :1], pool, pool)]
    options = {"lengths": gpu.on_gpu(integers(180)), "window": (15, 0)}
    results = [
        _flash.attend_to_cache(*given, block_table=gpu.on_gpu(each), **options)
        for each in (freed, table)
    ]
    assert results[0][0].isfinite().all()
    assert_same(*results)


def test_lengths_and_pages_out_of_range_are_clamped(put):
    query, pool = put(queries_of(2)), put(torch.randn(3, 16, 1, 16).half())
    results = [
        _flash.attend_to_cache(query, pool, pool, lengths=put(lengths), block_table=put(table))
        for lengths, table in [
            (integers(2**31 - 1, -4), integers([-1, 99], [1, 1])),
            (integers(32, 0), integers([0, 2], [1, 1])),
        ]
    ]
    assert_same(*results)


@dense_and_paged
@pytest.mark.parametrize(("new", "size", "value_size"), [(1, 16, 16), (19, 72, 8), (2, 5, 11)])
def test_an_append_writes_its_rows_and_no_others(put, page_size, new, size, value_size):
    lengths = [47, 0, 80 - new]
    caches = flash.caches(BRAIN, lengths, 80, size, 2, value_size)
    query, key, value = flash.random(BRAIN, new, new, size, batch=3, heads=2, value_size=value_size)
    given = {"key": key, "value": value, "lengths": integers(*lengths)}

    def stored():
        return [flash.paged(each, page_size)[0] if page_size else each for each in caches]

    if page_size:
        given["block_table"] = flash.paged(caches[0], page_size)[1]
    ours, placed = [*map(put, stored())], flash.mapped(put, given)
    results = _flash.attend_to_cache(put(query), *ours, **placed, window=CAUSAL)
    for cache, rows in zip(caches, (key, value), strict=True):
        for at, length in enumerate(lengths):
            cache[at, length : length + new] = rows[at]
    assert_same(ours, stored())
    assert placed["lengths"].tolist() == lengths
    known = (
        [x[: length + new] for x, length in zip(each, lengths, strict=True)] for each in caches
    )
    flash.check_sequences(*results, query, *known, window=CAUSAL)


def test_an_append_by_index_to_views_of_one_buffer_stops_at_their_capacity(put):
    expected = torch.randn(3, 2, 2, 10, 16).half()  # The heads come before the positions.
    buffer, (query, key, value) = put(expected), flash.random(HALF, 3, 3, batch=2, heads=2)
    given = {"key": key, "value": value, "lengths": integers(8, 1), "cache_index": integers(2, 0)}
    _flash.attend_to_cache(
        put(query), *buffer.transpose(2, 3).unbind(1), **flash.mapped(put, given)
    )
    for cache, rows in zip(expected.transpose(2, 3).unbind(1), (key, value), strict=True):
        cache[2, 8:], cache[0, 1:4] = rows[0, :2], rows[1]
    assert_same(buffer, expected)


@pytest.mark.parametrize(("name", "shape"), [("block_table", (3, 1)), ("cache_index", (3,))])
def test_a_row_that_pads_the_batch_writes_nothing(put, name, shape):
    expected, new = torch.randn(2, 2, 8, 1, 16).half(), queries_of(3, heads=1)
    places = {name: integers(-1, 1, 2).view(shape), "lengths": integers(-1, 4, 0)}
    buffer, given = put(expected), flash.mapped(put, places | {"key": new, "value": new})
    _flash.attend_to_cache(put(new), *buffer, **given)
    expected[:, 1, 4] = new[1, 0]
    assert_same(buffer, expected)


def test_new_keys_may_be_views_of_the_cache(put):
    before = torch.randn(1, 8, 1, 16).half()
    keys, values = put(before), put(before)
    new = {"key": keys[:, :4], "value": values[:, :4], "lengths": put(integers(2))}
    _flash.attend_to_cache(put(queries_of(1)), keys, values, **new)
    assert_same([keys[:, 2:6], values[:, 2:6]], [before[:, :4]] * 2)


def test_an_append_tells_autograd(put):
    query, keys, values = map(put, flash.random(HALF, 1, 8))
    loss = (keys * put(torch.ones(16).half()).requires_grad_()).sum()
    _flash.attend_to_cache(query, keys, values, key=query, value=query, lengths=put(integers(2)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def rotated(heads, turns, is_interleaved):
    """Multiplies pairs of columns, as complex numbers, by `turns` of [batch, length, pairs]."""
    columns = torch.arange(2 * turns.size(2))
    real, imaginary = columns.view(-1, 2).t() if is_interleaved else columns.view(2, -1)
    result = heads.double()
    product = torch.complex(result[..., real], result[..., imaginary]) * turns[:, :, None]
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize(
    ("size", "pairs", "table_dtype", "window"),
    [(64, 32, HALF, CAUSAL), (32, 8, torch.float32, (None, None)), (13, 3, HALF, (5, None))],
    ids=str,
)
def test_a_rotary_embedding(put, is_interleaved, size, pairs, table_dtype, window):
    lengths, angles = integers(17, 0), 6 * torch.rand(24, pairs)
    cos, sin = angles.cos().to(table_dtype), angles.sin().to(table_dtype)
    query, key, value = flash.random(HALF, 3, 3, size, batch=2, heads=4, key_heads=2)
    given = {"key": key, "value": value, "lengths": lengths, "cos": cos, "sin": sin}
    given = flash.mapped(put, given | {"query": query})
    keys, values = map(put, flash.caches(HALF, [17, 0], 24, size, 2))
    output, _ = _flash.attend_to_cache(
        key_cache=keys, value_cache=values, **given, is_interleaved=is_interleaved, window=window
    )
    assert_same([given["query"], given["key"]], [query, key])

    turns = torch.complex(cos.double(), sin.double())[lengths[:, None] + torch.arange(3)]
    written = torch.stack([keys[0, 17:20], keys[1, :3]]).cpu().double()
    torch.testing.assert_close(written, rotated(key, turns, is_interleaved), rtol=2**-11, atol=1e-6)
    query = rotated(query, turns[:, :1] if window == (None, None) else turns, is_interleaved)
    for at, length in enumerate((20, 3)):
        one = query[at, None], keys[at, None, :length].cpu(), values[at, None, :length].cpu()
        exact, torchs = (
            flash.dense(*(x.to(dtype) for x in one), window=window)[0]
            for dtype in (torch.float64, HALF)
        )
        tensors.assert_accurate(output[at, None], exact, torchs)


def test_a_replayed_graph_follows_the_lengths(gpu):
    query, *caches = map(gpu.on_gpu, flash.random(HALF, 1, 200, 64))
    copies, lengths = [*map(gpu.on_gpu, caches)], gpu.on_gpu(integers(3))
    new = {"key": query, "value": query, "lengths": lengths}
    with gpu.capture() as replay:
        results = _flash.attend_to_cache(query, *caches, **new)
    for length in (3, 190):
        lengths.fill_(length)
        replay()
        assert_same([*results, *caches], [*_flash.attend_to_cache(query, *copies, **new), *copies])


def test_a_step_of_decoding_compiles_whole(gpu):
    def step(query, keys, values, lengths):
        new = {"key": query, "value": query, "lengths": lengths}
        output, _ = _flash.attend_to_cache(query, keys, values, **new, window=CAUSAL)
        return output, _flash.attend_to_cache(query, keys, values)[0], keys, values

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for capacity in (20, 37):
        given = *flash.random(HALF, 1, capacity), integers(9)
        assert_same(*(function(*map(gpu.on_gpu, given)) for function in (compiled, step)))


def test_opcheck(put):
    query, keys, values = map(put, flash.random(HALF, 1, 20))
    others = put(integers(9)), *[None] * 7, True, None, None, 0, 0.0, 0
    new = query.clone(), query.clone(), *(put(torch.rand(20, 4)) for _ in range(2))
    for op, given in [
        (torch.ops.opkiln.attend_to_cache, [None] * 4),
        (torch.ops.opkiln.append_and_attend, new),
    ]:
        torch.library.opcheck(op.default, (query, keys, values, *given, *others))
