"""Attention with tensors as people have them, under the rest of torch, and with bad input."""

import functools
import random
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opkiln import ops
from tests.support import attention, tensors
from tests.support.gpus import MockGpu


def evoformer(query, key, value, mask_bias=None, pair_bias=None):
    return ops.evoformer_attention(query, key, value, mask_bias=mask_bias, pair_bias=pair_bias)


def sparse(query, key, value, mask_bias, pair_bias):
    layout = query.new_ones(
        -(-query.shape[2] // 16), -(-key.shape[2] // 16), dtype=torch.bool
    ).tril()
    heads = (each[0].transpose(1, 2) for each in (query, key, value))
    biases = {"mask_bias": mask_bias[0], "pair_bias": pair_bias[0]}
    return ops.block_sparse_attention(*heads, layout, 16, **biases).transpose(1, 2)[None]


def inputs(put=lambda x: x, length=20, size=8, dtype=torch.bfloat16, sequences=2):
    shapes = [(1, sequences, length, 2, size)] * 3 + [
        (1, sequences, 1, 1, length),
        (1, 1, 2, length, length),
    ]
    return [put(torch.randn(shape).to(dtype)) for shape in shapes]


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_layout_and_broadcast(put, seed):
    choose = random.Random(seed)
    batch, sequences, heads = (choose.randint(1, 3) for _ in range(3))
    queries, keys, size = choose.randint(1, 70), choose.randint(2, 70), choose.randint(1, 40)
    shapes = [(batch, sequences, length, heads, size) for length in (queries, keys, keys)]
    biases = [(batch, sequences, 1, 1), (batch, 1, heads, queries)][: choose.randint(0, 2)]
    shapes += [(*(choose.choice([1, n, n]) for n in shape), keys) for shape in biases]
    dtype = choose.choice([torch.float16, torch.bfloat16])
    attention.check(
        lambda tensor: tensors.laid_out(put(tensor), choose.choice(tensors.LAYOUTS)),
        evoformer,
        attention.plain_evoformer,
        [torch.randn(shape).to(dtype) for shape in shapes],
    )


@pytest.mark.parametrize("pair_shape", [(3, 2, 40, 40), (3, 1, 40, 40), (40, 40)])
def test_a_batch_with_one_pair_bias_or_its_own(put, pair_shape):
    layout = torch.tensor([[3, 0], [1, 1]])
    allowed = attention.spread(layout, 32, 40, 40)
    shapes = [(3, 2, 40, 16)] * 3 + [(3, 1, 1, 40), pair_shape]
    attention.check(
        put,
        lambda *x: ops.block_sparse_attention(
            *x[:3], put(layout), 32, mask_bias=x[3], pair_bias=x[4], scale=-0.2
        ),
        functools.partial(attention.plain, allowed=allowed, scale=-0.2),
        [torch.randn(shape).half() for shape in shapes],
    )


@pytest.mark.parametrize("pair_shape", [(2, 3, 2, 70, 70), (1, 3, 1, 70, 70), (3, 2, 1, 70)])
def test_a_pair_bias_may_differ_by_row_of_the_alignment(put, pair_shape):
    shapes = [(2, 3, 70, 2, 16)] * 3 + [(2, 3, 1, 1, 70), pair_shape]
    given = [torch.randn(shape).half() for shape in shapes]
    attention.check(put, evoformer, attention.plain_evoformer, given)


@pytest.mark.parametrize("block_size", [16, 64])
@pytest.mark.parametrize("size", [64, 128])
def test_a_layout_without_biases(put, size, block_size):
    """From Ampere on, NVIDIA's GPUs have kernels of their own for it."""
    layout = torch.rand(2, -(-100 // block_size), -(-200 // block_size)) < 0.4
    attention.check(
        put,
        lambda *x: ops.block_sparse_attention(*x, put(layout), block_size),
        functools.partial(attention.plain, allowed=attention.spread(layout, block_size, 100, 200)),
        [torch.randn(1, 2, length, size).bfloat16() for length in (100, 200, 200)],
    )


@pytest.mark.parametrize("rise", [2.0, 30.0, 3000.0])
def test_scores_that_rise_from_block_to_block(put, rise):
    """In half of the rows, the softmax must move a peak after it has guessed otherwise."""
    query, key, value = (torch.randn(1, 1, length, 64).half() for length in (64, 256, 256))
    query[..., 0] = torch.arange(64) % 2 * 8
    key[..., 0] = torch.arange(256) // 64 * rise
    layout = torch.ones(1, 4, dtype=torch.bool)
    output = ops.block_sparse_attention(*map(put, (query, key, value, layout)), 64)
    exact = attention.plain(query.double(), key.double(), value.double())
    torch.testing.assert_close(output.cpu().double(), exact, rtol=0, atol=3e-3)


def test_a_row_of_more_panels_than_a_wave_has_lanes(put):
    layout = torch.zeros(1, 70, dtype=torch.bool)
    layout[0, [1, 31, 32, 63, 64, 69]] = True
    allowed = attention.spread(layout, 64, 5, 64 * 70)
    attention.check(
        put,
        lambda *x: ops.block_sparse_attention(*x, put(layout), 64),
        functools.partial(attention.plain, allowed=allowed),
        [torch.randn(1, 1, length, 8).half() for length in (5, 64 * 70, 64 * 70)],
    )


def test_more_sequences_than_chunks_and_the_same_bits_twice(gpu):
    given, grad = inputs(gpu.on_gpu, sequences=19), torch.randn(1, 19, 20, 2, 8).bfloat16()
    attention.check(gpu.on_gpu, evoformer, attention.plain_evoformer, [x.cpu() for x in given])
    first, second = (attention.with_gradients(evoformer, given, grad) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_row_masked_by_a_large_number_follows_float32(put):
    given, grad = inputs(), torch.randn(1, 2, 20, 2, 8).bfloat16()
    given[3] = given[3].float()
    given[3][0, 0], given[3][0, 1, ..., 9:] = -1e9, torch.finfo(torch.float32).min
    actual = attention.with_gradients(evoformer, [*map(put, given)], put(grad))
    expected = attention.with_gradients(attention.plain_evoformer, [x.float() for x in given], grad)
    torch.testing.assert_close([x.float().cpu() for x in actual], expected, rtol=0.02, atol=0.03)


def test_a_row_with_only_the_lowest_numbers_is_an_average(put):
    given = inputs()
    given[3][0, 1] = given[4][..., 3, :] = torch.finfo(torch.bfloat16).min
    output, means = evoformer(*map(put, given)).cpu(), given[2].mean(2, keepdim=True)
    torch.testing.assert_close(output[:, :, 3:4], means, rtol=0.01, atol=0.005)
    torch.testing.assert_close(output[:, 1, :1], means[:, 1], rtol=0.01, atol=0.005)


def test_a_wider_pair_bias_is_rounded_and_saturates(put):
    given, wide = inputs(put, dtype=torch.float16), put(torch.randn(1, 1, 2, 20, 20) + 1000)
    wide[..., 2, 5] = 1e5
    output = evoformer(*given[:4], wide)
    assert torch.equal(output, evoformer(*given[:4], wide.clamp(max=65504).half()))
    assert torch.equal(output[:, :, 2], given[2][:, :, 5])


@pytest.mark.parametrize(
    ("mask_shape", "pair_shape"),
    [((3, 1, 1, 40), (3, 2, 40, 40)), ((3, 1, 1, 40), (2, 40, 40)), ((40,), (3, 1, 1, 40))],
)
def test_a_mode_that_watches_sees_the_ops_and_changes_no_bit(put, mask_shape, pair_shape):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **(kwargs or {}))

    def attend(query, key, value, mask, pair):
        biases = {"mask_bias": mask, "pair_bias": pair}
        return ops.block_sparse_attention(query, key, value, layout, 32, **biases)

    def gradients(forward_mode, backward_mode):
        with forward_mode:
            output = attend(*leaves)
        with backward_mode:
            return output, *torch.autograd.grad(output, leaves, leaves[0].detach())

    seen, layout = [], put(torch.tensor([[1, 0], [1, 1]]))
    shapes = [(3, 2, 40, 16)] * 3 + [mask_shape, pair_shape]
    leaves = [put(torch.randn(shape).half()).requires_grad_() for shape in shapes]
    expected = gradients(nullcontext(), nullcontext())
    for first, names in (nullcontext(), []), (Watcher(), ["opkiln::attention"]):
        seen.clear()
        torch.testing.assert_close(gradients(first, Watcher()), expected, rtol=0, atol=0)
        assert [each for each in seen if "opkiln" in each] == [*names, "opkiln::attention_backward"]


@pytest.mark.parametrize("size", [5, 8])
def test_a_sparse_output_has_its_heads_side_by_side_and_may_be_written(put, size):
    x, layout = put(torch.randn(3, 2, 20, size).half()).requires_grad_(), put(torch.ones(2, 2) > 0)
    output = ops.block_sparse_attention(x, x, x, layout, 16)
    assert output.transpose(1, 2).is_contiguous()
    assert not output.zero_().any()


def test_a_layout_of_integers_may_change_before_the_backward_pass(put):
    x, layout = put(torch.randn(1, 1, 32, 8).half()).requires_grad_(), put(torch.eye(2).long())
    first, second = (ops.block_sparse_attention(x, x, x, layout, 16) for _ in range(2))
    expected = torch.autograd.grad(first, x, x)
    layout.fill_(1)
    torch.testing.assert_close(torch.autograd.grad(second, x, x), expected, rtol=0, atol=0)


def test_a_saved_tensor_that_has_shrunk_is_refused(put):
    given = [each.requires_grad_() for each in inputs(put)]
    output = evoformer(*given)
    given[2].data = given[2].data[:, :, :5]
    with pytest.raises(ValueError, match="tensors that agree"):
        output.backward(given[0])


def test_a_nan_reaches_its_own_rows_and_no_others(put):
    given = inputs()
    given[1][0, 1, 3, 0, 2] = torch.nan
    assert evoformer(*map(put, given)).isnan().sum((2, 4)).tolist() == [[[0, 0], [160, 0]]]


@pytest.mark.launches_nothing
@pytest.mark.parametrize("shapes", [[(0, 5), (0, 5)], [(2, 0), (2, 5)], [(2, 5), (2, 0)]])
def test_empty_tensors(gpu, shapes):
    query, key = (gpu.on_gpu(torch.ones(1, *shape, 2, 8).half()) for shape in shapes)
    results = attention.with_gradients(evoformer, [query, key, key], torch.ones_like(query))
    torch.testing.assert_close(results, [0 * query, 0 * query, 0 * key, 0 * key])


def test_opcheck(put):
    given = [each.requires_grad_() for each in inputs(put)]
    layout = put(torch.ones(1, 2, 2, dtype=torch.bool))
    for others in [(*given[3:], None, 0, 0.3), (None, None, layout, 16, 0.3)]:
        torch.library.opcheck(torch.ops.opkiln.attention.default, (*given[:3], *others))
    problem = *(each.detach() for each in given), layout, 16, 0.3
    output, statistics = torch.ops.opkiln.attention(*problem)
    arguments = *problem, output, statistics, output, False, True
    torch.library.opcheck(torch.ops.opkiln.attention_backward.default, arguments)


@pytest.fixture(scope="module", params=[evoformer, sparse])
def function(request):
    """Its graphs are the same for every GPU, so the mocks share them."""
    torch.compiler.reset()
    return request.param


def test_it_compiles_whole_for_any_length(gpu, function):
    backend = "aot_eager" if isinstance(gpu, MockGpu) else "inductor"
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for length in (20, 37):
        given = inputs(gpu.on_gpu, length)
        results = [attention.with_gradients(each, given, given[0]) for each in (compiled, function)]
        torch.testing.assert_close(*results)


def test_autocast_narrows_and_gives_gradients_in_float32(gpu):
    given = inputs(gpu.on_gpu, dtype=torch.float32)
    with torch.autocast(gpu.device.type, torch.bfloat16):
        output, *grads = attention.with_gradients(evoformer, given, given[0])
    assert {each.dtype for each in grads} == {torch.float32}
    assert torch.equal(output, evoformer(*(x.bfloat16() for x in given[:3]), *given[3:]))


def test_a_replayed_graph_reads_the_new_values_and_layout(gpu):
    query, layout = gpu.on_gpu(torch.randn(1, 1, 32, 8).half()), gpu.on_gpu(torch.eye(2).bool())
    with gpu.capture() as replay:
        output = ops.block_sparse_attention(query, query, query, layout, 16)
    query.mul_(2)
    layout.logical_not_()
    replay()
    assert torch.equal(output, ops.block_sparse_attention(query, query, query, layout, 16))


@pytest.mark.launches_nothing
def test_meta_tensors(gpu):
    assert evoformer(*inputs(lambda x: x.to("meta"), size=5)).shape == (1, 2, 20, 2, 5)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: [x[0][0], *x[1:]], ValueError, r"query must be \[batch, sequences"),
        (lambda x: [x[0], x[1].half(), x[2]], TypeError, "key must be bfloat16, not"),
        (lambda x: [*x[:2], x[2][:, :, 1:]], ValueError, r"value must have the shape \(1, 2, 20"),
        (lambda x: [*x[:3], x[4]], ValueError, r"mask_bias must broadcast to \(1, 2, 1, 1, 20\)"),
        (lambda x: [*x[:3], x[3] > 0], TypeError, "mask_bias must be float32"),
        (lambda x: [*x[:4], x[4][..., 1:]], ValueError, "pair_bias must broadcast to"),
        (lambda x: [each.float() for each in x], TypeError, "On a GPU, query must be float16"),
        (lambda x: [x[0].repeat(1, 1, 1, 1, 17)] * 3, ValueError, "from 1 to 128, not 136"),
        (lambda x: [x[0][:, :, :1].expand(1, 2, 2**22 + 1, 2, 8)] * 3, ValueError, r"of 2\^22"),
    ],
)
def test_bad_tensors_are_refused(gpu, change, error, message):
    with pytest.raises(error, match=message):
        evoformer(*change(inputs(gpu.on_gpu)))


@pytest.mark.launches_nothing
def test_bad_layouts_are_refused(gpu):
    query, layout = gpu.on_gpu(torch.ones(1, 2, 40, 8).half()), torch.ones(3, 3, dtype=torch.bool)
    attend = functools.partial(ops.block_sparse_attention, query, query, query)
    with pytest.raises(
        ValueError, match=r"must have the shape \(2, 2\) or \(2, 2, 2\), not \(3, 3"
    ):
        attend(gpu.on_gpu(layout), 32)
    with pytest.raises(ValueError, match="block_size must be a multiple of 16 up to 128, not 15"):
        attend(gpu.on_gpu(layout), 15)
    with pytest.raises(ValueError, match="scale must be a finite number"):
        attend(gpu.on_gpu(layout), 16, scale=torch.nan)
    with pytest.raises(ValueError, match="layout must be on GPU 0 like query"):
        attend(gpu.on_host(layout), 16)
    with pytest.raises(ValueError, match="tensors that agree"):
        torch.ops.opkiln.attention(
            query[None], query[None, :, :1], query[None], None, None, None, 0, 1
        )


@pytest.mark.real_gpu
@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_many_panels_and_sequences(gpu, size):
    given = inputs(gpu.on_gpu, length=300, size=size, sequences=40)
    actual = attention.with_gradients(evoformer, given, given[2])
    exact = attention.with_gradients(
        attention.plain_evoformer, [x.double() for x in given], given[2]
    )
    torchs = attention.with_gradients(attention.plain_evoformer, given, given[2])
    for ours, wanted, theirs in zip(actual, exact, torchs, strict=True):
        tensors.assert_accurate(ours, wanted.detach().cpu(), theirs)


@pytest.mark.real_gpu
def test_offsets_past_32_bits(gpu):
    x = torch.zeros(1, 2**17 + 1, 64, 4, 64, dtype=torch.bfloat16, device=gpu.device)
    x[0, -1] = torch.randn_like(x[0, -1])
    last = x[:, -1:].clone()
    output = evoformer(x, x, x)
    assert torch.equal(output[:, -1:], evoformer(last, last, last))
    assert not output[:, :-1].any()
