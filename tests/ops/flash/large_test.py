"""Flash attention at sizes that only a real GPU has the time or the memory for."""

import pytest
import torch

from opkiln import ops
from opkiln.ops import _flash
from tests.support import attention, flash
from tests.support.flash import CAUSAL, HALVES, integers

pytestmark = pytest.mark.real_gpu
BRAIN = torch.bfloat16


def peak_bytes(function, inputs):
    """Returns the most memory that both passes take beyond their inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attention.with_gradients(function, inputs, inputs[0])
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("size", [16, 32, 64, 128, 256])
@pytest.mark.parametrize(
    "options",
    [{}, {"window": CAUSAL}, {"window": (300, 70), "deterministic": True}, {"softcap": 5.0}],
    ids=str,
)
def test_many_tiles(gpu, dtype, size, options):
    given = flash.random(dtype, 1100, 1300, size, batch=2, heads=4, key_heads=2)
    flash.check(gpu.on_gpu, *map(gpu.on_gpu, given), **options)


@pytest.mark.parametrize("size", [32, 64, 128])
def test_many_packed_sequences(gpu, size):
    offsets = gpu.on_gpu(torch.randint(0, 700, (20,)).cumsum(0).int())
    given = map(gpu.on_gpu, flash.random(BRAIN, offsets[-1], offsets[-1], size, heads=2))
    flash.check(gpu.on_gpu, *given, query_offsets=offsets, key_offsets=offsets, window=CAUSAL)


@pytest.mark.parametrize("page_size", [None, 256])
def test_a_long_cache(gpu, page_size):
    lengths, query = [32768, 20001, 5], torch.randn(3, 1, 8, 128).to(BRAIN)
    flash.check_cache(
        gpu.on_gpu, query, *flash.caches(BRAIN, lengths, 32768, 128, 2), lengths, page_size
    )


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}], ids=str)
@pytest.mark.parametrize("length", [64, 128])
def test_offsets_past_32_bits(gpu, options, length):
    def attend(query, key, value):
        return _flash.attention(query, key, value, **options)[0]

    x = torch.zeros(2**23 // length + 1, length, 4, 64, dtype=BRAIN, device=gpu.device)
    x[-1] = torch.randn_like(x[-1])
    last = x[-1:].clone()
    expected = attention.with_gradients(attend, [last] * 3, last)
    for ours, wanted in zip(attention.with_gradients(attend, [x] * 3, x), expected, strict=True):
        torch.testing.assert_close(ours[-1:], wanted)
        assert not ours[:-1].any()


def test_a_mask_past_32_bits(gpu):
    length = 2**16 + 64
    query, key, value = (torch.randn(1, 1, length, 16).to(gpu.device, BRAIN) for _ in range(3))
    mask = torch.eye(length, dtype=torch.bool, device=gpu.device)
    assert torch.equal(ops.scaled_dot_product_attention(query, key, value, mask), value)


def test_a_page_past_32_bits(gpu):
    keys, values = (
        torch.zeros(2**13 + 1, 256, 8, 128, dtype=BRAIN, device=gpu.device) for _ in range(2)
    )
    query, key, value = map(gpu.on_gpu, flash.random(BRAIN, 1, 1, 128, heads=8))
    places = {"lengths": gpu.on_gpu(integers(0)), "block_table": gpu.on_gpu(integers([2**13]))}
    output, _ = _flash.attend_to_cache(query, keys, values, key=key, value=value, **places)
    assert torch.equal(output, value)
    assert torch.equal(keys[-1:, :1], key)
    assert not keys[:-1].any()


@pytest.mark.parametrize("options", [{"is_causal": True}, {"dropout_p": 0.1}], ids=str)
@pytest.mark.parametrize("length", [2**14, 2**16])
def test_memory_is_linear_in_the_length(gpu, length, options):
    x = torch.randn(1, 2, length, 64, dtype=BRAIN, device=gpu.device)
    peak = peak_bytes(lambda *given: ops.scaled_dot_product_attention(*given, **options), [x] * 3)
    assert peak < 12 * x.nbytes


@pytest.mark.parametrize("shape", [(8, 1, 1, 4096), (4096, 4096), (8, 8, 4096, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, BRAIN])
def test_a_broadcast_mask_is_never_expanded(gpu, shape, dtype):
    """Expanded, even a bool one would take 32 times the bytes of the query."""
    x = torch.randn(8, 8, 4096, 64, dtype=BRAIN, device=gpu.device)
    mask = torch.ones(shape, dtype=dtype, device=gpu.device)
    if dtype == torch.bool:
        expanded = mask.expand(8, 8, 4096, 4096)
        peak = peak_bytes(
            lambda *given: ops.scaled_dot_product_attention(*given, expanded), [x] * 3
        )
    else:
        peak = peak_bytes(ops.scaled_dot_product_attention, [x, x, x, mask])
    assert peak < 12 * x.nbytes + 4 * mask.nbytes


def test_packed_offsets_past_32_bits(gpu):
    def attend(offsets, x):
        def call(*given):
            return _flash.attention(*given, query_offsets=offsets, key_offsets=offsets)[0]

        return attention.with_gradients(call, [x] * 3, x)

    x = torch.zeros(1, 100 * 84_000, 4, 64, dtype=BRAIN, device=gpu.device)
    x[:, -100:] = last = torch.randn_like(x[:, -100:])
    offsets = torch.arange(0, x.size(1) + 1, 100, dtype=torch.int32, device=gpu.device)
    for ours, wanted in zip(attend(offsets, x), attend(offsets[:2], last), strict=True):
        torch.testing.assert_close(ours[:, -100:], wanted)
        assert not ours[:, :-100].any()
