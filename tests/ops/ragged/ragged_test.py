"""FastGen's ops, called as DeepSpeed calls them, against formulas in float64."""

import itertools

import pytest
import torch

from opkiln.deepspeed._ops import ragged_device_ops as op
from opkiln.deepspeed._ops import ragged_ops

MIXED = [(9, 0), (1, 37), (20, 14), (1, 15)]  # Each sequence's new tokens, and its cached ones.


class Batch:
    """Deals the pages out in a shuffled order. Every tensor has rows to spare."""

    def __init__(self, put, sequences=MIXED, page_size=16, padding=2):
        self.page_size = page_size
        counts = [-(-(new + cached) // page_size) for new, cached in sequences]
        self.pages = sum(counts) + 1
        self.lists = torch.randperm(self.pages)[1:].int().split(counts)
        self._placed = [put(each) for each in self.lists]
        firsts = [0, *itertools.accumulate(new for new, _ in sequences)]
        self.tokens, self.rows = firsts[-1], firsts[-1] + padding
        self.last_rows = [each - 1 for each in firsts[1:]]
        self.owners = [at for at, (new, _) in enumerate(sequences) for _ in range(new)]
        self.positions = torch.cat([torch.arange(new) + cached for new, cached in sequences])
        rows = [[first, *each, 0] for first, each in zip(firsts, sequences, strict=False)]
        self.on_host = [
            torch.tensor([self.tokens, len(sequences)]).int(),
            torch.tensor([*rows, [0, 1, 0, 0]]).int(),
            torch.tensor(self.owners + [0] * padding).int(),
            torch.tensor([each.data_ptr() for each in self._placed] + [0]),
        ]
        self.metadata = [put(each) for each in self.on_host]

    def slots(self, owner, positions):
        return self.lists[owner][positions // self.page_size].long(), positions % self.page_size

    def atoms(self, most_queries):
        atoms, (counts, sequences, _, lists) = torch.empty(20, 8).int(), self.on_host
        return atoms[
            : op.build_atoms(atoms, counts, sequences, lists, most_queries, self.page_size)
        ]


def rotated(heads, positions, frequencies):
    """Takes [tokens, heads, size]. The angles are rounded to float32, as transformers has them."""
    pairs = len(frequencies)
    angles = (positions[:, None, None].float() * frequencies).double()
    x, y, rest = heads.double().split([pairs, pairs, heads.size(2) - 2 * pairs], -1)
    turned = torch.complex(x, y) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag, rest], -1)


def assert_rounded(actual, expected, slack=1e-6):
    rounding = torch.finfo(actual.dtype).eps * 0.51
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=rounding, atol=slack)


@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "size", "pairs"),
    [
        (torch.float16, 4, 2, 64, 32),
        (torch.bfloat16, 3, 1, 80, 16),
        (torch.float16, 2, 2, 22, 9),
        (torch.bfloat16, 71, 1, 32, 16),
        (torch.float16, 4, 2, 24, 0),
    ],
)
def test_keys_and_values_reach_their_slots(put, dtype, heads, key_heads, size, pairs):
    batch = Batch(put, [(5, 13), (1, 37)])
    qkv = torch.randn(batch.rows, heads + 2 * key_heads, size).to(dtype)
    past = torch.randn(batch.pages, 16, 2, key_heads, size).to(dtype)
    frequencies, placed, cache = torch.rand(pairs), put(qkv), put(past)
    q, k, v = placed.flatten(1).split([heads * size, key_heads * size, key_heads * size], 1)
    if pairs:
        op.kv_trained_rotary_embeddings(cache, q, k, v, put(frequencies), *batch.metadata)
    else:
        op.linear_kv_copy(cache, q, k, v, *batch.metadata)

    turned = rotated(qkv[: batch.tokens], batch.positions, frequencies)
    expected, expected_cache = qkv.double(), past.double()
    expected[: batch.tokens, :heads] = turned[:, :heads]
    for row, (owner, position) in enumerate(zip(batch.owners, batch.positions, strict=True)):
        key, value = turned[row, heads:-key_heads], expected[row, -key_heads:]
        expected_cache[batch.slots(owner, position)] = torch.stack([key, value])
    assert_rounded(placed, expected)
    assert_rounded(cache, expected_cache)


@pytest.mark.parametrize("cached", [0, 2**17 - 4, 2**21 - 8])
def test_rope_is_accurate_however_far_the_position(gpu, cached):
    pages = gpu.on_gpu(torch.zeros(2**21 // 8, dtype=torch.int32))
    words = [[8, 1], [[0, 8, cached, 0]], [0] * 8]
    metadata = [*(torch.tensor(each).int() for each in words), torch.tensor([pages.data_ptr()])]
    ones = torch.cat([torch.ones(8, 64), torch.zeros(8, 64)], 1)
    q, cache = gpu.on_gpu(ones), gpu.on_gpu(torch.zeros(1, 8, 2, 1, 128))
    op.kv_rotary_embeddings(cache, q, q.clone(), q.clone(), 128, 5e5, *map(gpu.on_gpu, metadata))
    frequencies = (5e5 ** (torch.arange(64).double() / -64)).float()
    expected = rotated(ones[:, None], torch.arange(8) + cached, frequencies)
    assert (q.cpu() - expected[:, 0]).abs().max() < 3e-7


def test_a_block_outside_the_cache_is_not_written(gpu):
    batch = Batch(gpu.on_gpu, [(3, 0)])
    batch._placed[0].fill_(batch.pages)
    cache = gpu.on_gpu(torch.zeros(batch.pages + 1, 16, 2, 1, 8).half())
    q, k, v = gpu.on_gpu(torch.ones(3, batch.rows, 8).half())
    op.linear_kv_copy(cache[:-1], q, k, v, *batch.metadata)
    assert not cache.any()


@pytest.mark.parametrize(
    ("dtype", "size", "most_queries", "is_causal"),
    [(torch.float16, 64, 8, True), (torch.bfloat16, 24, 64, True), (torch.float16, 80, 64, False)],
)
def test_attention_sees_each_sequences_own_pages(put, dtype, size, most_queries, is_causal):
    batch = Batch(put, padding=0)
    q = torch.randn(batch.tokens, 3, size).to(dtype)
    cache = torch.full((batch.pages, 16, 2, 1, size), torch.nan, dtype=dtype)
    for owner, (new, cached) in enumerate(MIXED):
        slots = batch.slots(owner, torch.arange(new + cached))
        cache[slots] = torch.randn(new + cached, 2, 1, size).to(dtype)
    out, atoms = put(torch.zeros_like(q).flatten(1)), put(batch.atoms(most_queries))
    op.flash_attn_by_atoms(out, put(q).flatten(1), *put(cache).unbind(2), atoms, 0.2, is_causal)

    for row, (owner, position) in enumerate(zip(batch.owners, batch.positions, strict=True)):
        seen = torch.arange(position + 1 if is_causal else sum(MIXED[owner]))
        keys, values = cache[batch.slots(owner, seen)][:, :, 0].double().unbind(1)
        expected = (q[row].double() @ keys.T * 0.2).softmax(-1) @ values
        assert_rounded(out[row].view(3, size), expected, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "id_dtype", "width"),
    [(torch.float16, torch.int64, 64), (torch.bfloat16, torch.int32, 13), (torch.float32, None, 8)],
)
def test_embedding_and_the_last_rows(put, dtype, id_dtype, width):
    batch = Batch(put)
    words, places = torch.randn(11, width).to(dtype), torch.randn(36, width).to(dtype)
    ids = torch.randint(11, (batch.rows,), dtype=id_dtype)
    ids[:3] = torch.tensor([-1, 11, 2**32 + 1 if id_dtype is torch.int64 else 2**31 - 1])
    rows, last = (put(torch.full((count, width), 7, dtype=dtype)) for count in (batch.rows, 6))
    op.ragged_embed(
        rows, put(ids), put(words), put(places) if id_dtype else None, 2, *batch.metadata
    )
    op.gather_for_logits(last, rows, *batch.metadata[:2])

    expected = torch.full((batch.rows, width), 7.0).double()
    added = places[(batch.positions[3:] + 2).clamp(max=35)] if id_dtype else 0
    expected[3 : batch.tokens] = words[ids[3 : batch.tokens]].double() + added
    assert_rounded(rows, expected)
    assert_rounded(last, expected[[*batch.last_rows, -1, -1]])


@pytest.mark.launches_nothing
def test_atoms_cut_up_the_new_tokens(gpu):
    batch = Batch(gpu.on_gpu, [(20, 14), (1, 37)])
    atoms = batch.atoms(16)
    assert atoms[:, 2:7].tolist() == [[0, 16, 2, 30, 14], [16, 4, 3, 34, 30], [20, 1, 3, 38, 37]]
    addresses = atoms[:, :2].contiguous().view(torch.int64).flatten()
    assert torch.equal(addresses, batch.on_host[3][[0, 0, 1]])
    with pytest.raises(ValueError, match="makes 21 atoms, but atoms has room for 20"):
        batch.atoms(1)


@pytest.mark.launches_nothing
def test_misfits_are_refused_by_name(gpu):
    batch = Batch(gpu.on_gpu)
    cache = gpu.on_gpu(torch.zeros(batch.pages, 16, 2, 1, 12).half())
    q, k, v = gpu.on_gpu(torch.zeros(3, batch.rows, 12).half())
    atoms, metadata = gpu.on_gpu(batch.atoms(64)), batch.metadata
    for message, function, *arguments in [
        (r"k must be \[tokens=33, width=12\]", op.linear_kv_copy, cache, q, k[:, :8], v, *metadata),
        ("v must be float16", op.linear_kv_copy, cache, q, k, v.float(), *metadata),
        ("must be contiguous", op.linear_kv_copy, cache[:, :8], q, k, v, *metadata),
        ("at most the head size", op.kv_rotary_embeddings, cache, q, k, v, 16, 1e4, *metadata),
        ("must be even", op.kv_rotary_embeddings, cache, q, k, v, 7, 1e4, *metadata),
        (
            "needs dense rows",
            op.kv_rotary_embeddings,
            cache,
            q[:1].expand_as(q),
            k,
            v,
            8,
            2,
            *metadata,
        ),
        ("share memory", op.gather_for_logits, q[:1].expand(4, 12), k, *metadata[:2]),
        ("multiple of 8", op.flash_attn_by_atoms, k, q, *cache.unbind(2), atoms, 1.0, True),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            function(*arguments)


@pytest.mark.launches_nothing
def test_a_cache_whose_rows_32_bits_cannot_number_is_refused(gpu, tmp_path):
    batch = Batch(torch.clone)
    # A sparse file takes neither memory nor disk.
    mapped = torch.from_file(str(tmp_path / "cache"), shared=True, size=2**32, dtype=torch.float16)
    cache, (q, k, v) = mapped.view(2**27, 16, 2, 1, 1), torch.zeros(3, batch.rows, 1).half()
    with pytest.raises(ValueError, match=r"may hold 2\^31 - 1 tokens, not 2147483648"):
        op.linear_kv_copy(cache, q, k, v, *batch.metadata)


@pytest.mark.launches_nothing
def test_views_share_the_buffer_and_stay_inside_it(gpu):
    buffer = gpu.on_gpu(torch.zeros(64, dtype=torch.uint8))
    view = ragged_ops.allocate_view_on(torch.empty(3, 2).half().T, buffer, 52)
    assert (view.shape, view.stride(), view.device) == ((2, 3), (1, 2), buffer.device)
    view.fill_(1)
    assert buffer.view(torch.float16).tolist() == [0] * 26 + [1] * 6
    with pytest.raises(ValueError, match="bytes 54 to 66, but the buffer has only 64"):
        ragged_ops.allocate_view_like((2, 3), (1, 2), view, buffer, 54)
    mirror = ragged_ops.allocate_fast_host_buffer(view)
    assert (mirror.shape, mirror.dtype, mirror.is_cpu) == (view.shape, view.dtype, True)
    assert mirror.is_pinned() == view.is_cuda
