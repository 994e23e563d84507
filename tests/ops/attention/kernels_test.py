"""The kernels of attention against float64. This runs on each family of matrix instructions."""

import itertools

import pytest
import torch

from opkiln import ops
from tests.support import attention

HALVES = [torch.float16, torch.bfloat16]


def evoformer(query, key, value, mask_bias=None, pair_bias=None):
    return ops.evoformer_attention(query, key, value, mask_bias=mask_bias, pair_bias=pair_bias)


def random(dtype, batch, sequences, queries, keys, heads, size):
    shapes = [(batch, sequences, length, heads, size) for length in (queries, keys, keys)]
    shapes += [(batch, sequences, 1, 1, keys), (batch, 1, heads, queries, keys)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "sizes",
    [
        (2, 3, 17, 9, 2, 8),
        (1, 1, 67, 70, 1, 16),
        (1, 1, 65, 131, 1, 32),
        (1, 2, 70, 40, 1, 48),
        (1, 1, 33, 66, 1, 128),
    ],
    ids=str,
)
def test_the_output_and_all_gradients(gpu, dtype, sizes):
    attention.check(gpu.on_gpu, evoformer, attention.plain_evoformer, random(dtype, *sizes))


@pytest.mark.parametrize(
    ("dtype", "block_size", "size"),
    list(zip(itertools.cycle(HALVES), [16, 32, 48, 64, 128], [16, 72, 8, 64, 24])),
)
def test_a_layout_with_biases_and_short_last_blocks(gpu, dtype, block_size, size):
    queries, keys = 2 * block_size + 5, 2 * block_size + 19
    layout = torch.rand(2, 3, -(-keys // block_size)) < 0.5
    layout[0, 1], layout[1, :, 0], layout[0, 0, 0], layout[1, 2, 2] = False, False, True, True
    allowed = attention.spread(layout, block_size, queries, keys)
    shapes = [(1, 2, length, size) for length in (queries, keys, keys)] + [
        (keys,),
        (2, queries, keys),
    ]

    def ours(query, key, value, mask, pair):
        biases = {"mask_bias": mask, "pair_bias": pair}
        return ops.block_sparse_attention(
            query, key, value, gpu.on_gpu(layout), block_size, **biases
        )

    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    attention.check(gpu.on_gpu, ours, lambda *x: attention.plain(*x, allowed=allowed), inputs)


def test_without_a_mask_the_padding_stays_hidden(gpu):
    """Every true score is far below the zero that a key past the end would get."""
    query, key, value, *_ = random(torch.float16, 1, 1, 5, 70, 1, 16)
    query[..., 0], key[..., 0] = 20, -20
    attention.check(gpu.on_gpu, evoformer, attention.plain_evoformer, [query, key, value])


def test_float32_biases_over_more_keys_than_a_block_has_threads(gpu):
    inputs = random(torch.bfloat16, 1, 2, 3, 260, 2, 8)
    biases = [each.float() for each in inputs[3:]]
    grad = torch.randn_like(inputs[0])
    wide, narrow = (
        attention.with_gradients(evoformer, [*map(gpu.on_gpu, given)], grad)
        for given in ([*inputs[:3], *biases], inputs)
    )
    attention.check(gpu.on_gpu, evoformer, attention.plain_evoformer, inputs)
    torch.testing.assert_close([each.bfloat16() for each in wide], narrow, rtol=0, atol=0)


def test_masked_keys_and_rows(gpu):
    inputs = random(torch.bfloat16, 1, 2, 20, 80, 1, 16)
    inputs[3][0, 0, ..., :66] = inputs[3][0, 1] = inputs[4][..., 7, :] = -torch.inf
    output, *grads = attention.check(gpu.on_gpu, evoformer, attention.plain_evoformer, inputs)
    assert not output[0, 1].any()
    assert not output[0, 0, 7].any()
    assert not grads[2][0, 0, :66].any()
