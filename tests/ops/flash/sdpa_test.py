"""`scaled_dot_product_attention` means what torch's does, and works under the rest of torch."""

import functools
import math

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from opkiln import ops
from opkiln.ops import _flash
from tests.support import attention, tensors
from tests.support.gpus import MockGpu

ours = ops.scaled_dot_product_attention
causal = functools.partial(ours, is_causal=True)


def inputs(put=lambda x: x, length=20, size=16, dtype=torch.bfloat16):
    return [put(torch.randn(2, 2, length, size).to(dtype)) for _ in range(3)]


def torchs(query, key, value, *mask, enable_gqa=False, **options):
    """torch 2.4 has no `enable_gqa`, which later releases define by this repetition."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, *mask, **options)


def assert_like_torch(put, shapes, **options):
    """A fourth shape is that of a float mask."""
    given = [torch.randn(shape).half() for shape in shapes]
    wide, reference = [each.double() for each in given], functools.partial(torchs, **options)
    grad = torch.randn(reference(*wide).shape).half()
    actual = attention.with_gradients(
        functools.partial(ours, **options), [*map(put, given)], put(grad)
    )
    # This is about meaning. The other files hold the rounding errors to those of torch.
    for result, exact in zip(actual, attention.with_gradients(reference, wide, grad), strict=True):
        slack = 2 * torch.finfo(result.dtype).eps * exact.abs().max().item()
        torch.testing.assert_close(result.cpu().double(), exact, rtol=0, atol=slack)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.1}], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(9, 70), (70, 9)])
def test_the_options(put, options, queries, keys):
    assert_like_torch(put, [(1, 2, queries, 16), (1, 2, keys, 16), (1, 2, keys, 24)], **options)


@pytest.mark.parametrize(
    "leading",
    [
        [(), (), ()],
        [(3,), (3,), (3,), ()],
        [(3,), (), (1,), (3,)],
        [(2, 3), (2, 1), (2, 1)],
        [(2, 1), (2, 3), (2, 3)],
        [(1, 2), (3, 2), (3, 2), (3, 1)],
        [(3, 2), (1, 2), (2,)],
        [(2, 3), (2, 3), (2, 1)],
        [(2, 3, 2)] * 3,
        [*[(2, 3, 2)] * 3, (2, 1, 2)],
        [*[(2, 3, 2)] * 3, (1, 3, 1)],
        [*[(2, 3, 2)] * 3, (2, 3, 1)],
        [(2, 3, 2), (3, 1), (2, 1, 1), (3, 2)],
    ],
    ids=str,
)
def test_the_leading_dimensions_broadcast(put, leading):
    lasts = (5, 8), (7, 8), (7, 8), (5, 7)
    assert_like_torch(put, [(*first, *last) for first, last in zip(leading, lasts, strict=False)])


@pytest.mark.parametrize(
    "leading",
    [
        [(2, 6), (2, 2), (2, 2)],
        [(1, 6), (1, 2), (1, 3)],
        [(4,), (2,), (2,), (4,)],
        [(2, 2, 4), (2, 2, 2), (2, 2, 2), (2, 1, 4)],
    ],
    ids=str,
)
def test_grouped_heads(put, leading):
    lasts = (5, 8), (7, 8), (7, 8), (5, 7)
    shapes = [(*first, *last) for first, last in zip(leading, lasts, strict=False)]
    assert_like_torch(put, shapes, enable_gqa=True)


def test_a_bool_mask_applies_beside_is_causal(put):
    mask = torch.rand(2, 1, 1, 20) < 0.7
    mask[0, ..., :3] = False
    reference = functools.partial(attention.plain, allowed=mask & torch.ones(20, 20).tril().bool())
    output, *_ = attention.check(put, lambda *x: causal(*x, put(mask)), reference, inputs())
    assert not output[0, :, :3].any()


@pytest.mark.parametrize("size", [5, 16])
def test_the_output_is_laid_out_like_the_query_and_may_be_written(put, size):
    x = put(torch.randn(2, 9, 3, size).half()).requires_grad_()
    output = ours(*[x.transpose(1, 2)] * 3)
    assert output.transpose(1, 2).is_contiguous()
    assert ours(x, x, x).is_contiguous()
    assert not output.zero_().any()


def test_dropout_follows_the_generator_and_survives_checkpointing(put):
    def run(function, seed):
        torch.manual_seed(seed)
        return attention.with_gradients(function, given, given[0])

    given, dropped = inputs(put), functools.partial(ours, dropout_p=0.5)
    first = run(dropped, 1)
    again = run(functools.partial(checkpoint, dropped, use_reentrant=False), 1)
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    assert not torch.equal(dropped(*given), first[0])


def test_dropout_keeps_its_share_and_scales_it(put):
    zeros, value = put(torch.zeros(1, 2, 64, 64).half()), put(torch.eye(64).half())
    weights = 64 * ours(zeros, zeros, value, dropout_p=0.75)
    assert weights.unique().tolist() == [0, 4]
    assert abs(weights.float().mean().item() - 1) < 0.08


def test_torchs_switch_makes_the_backward_pass_repeatable(gpu):
    query, key = (gpu.on_gpu(torch.randn(1, 1, length, 64).half()) for length in (40, 400))
    torch.use_deterministic_algorithms(True)
    try:
        results = [attention.with_gradients(ours, [query, key, key], query) for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    "shapes", [[(0, 2, 5)] * 2, [(1, 2, 0), (1, 2, 5)], [(1, 2, 5), (1, 2, 0)]]
)
def test_empty_tensors(gpu, shapes):
    query, key = (gpu.on_gpu(torch.ones(*shape, 8).half()) for shape in shapes)
    results = attention.with_gradients(ours, [query, key, key], torch.ones_like(query))
    torch.testing.assert_close(results, [0 * query, 0 * query, 0 * key, 0 * key])


@pytest.mark.launches_nothing
def test_meta_tensors(gpu):
    query, key, value = inputs(lambda x: x.to("meta"))
    assert ours(query[:, :, :3], key, value[..., :5]).shape == (2, 2, 3, 5)


@pytest.mark.launches_nothing
def test_float32_is_for_the_host_alone(gpu):
    given = inputs(dtype=torch.float32)
    with pytest.raises(TypeError, match="On a GPU, query must be float16 or bfloat16"):
        ours(*map(gpu.on_gpu, given))
    exact = torchs(*(each.double() for each in given), is_causal=True)
    tensors.assert_accurate(causal(*map(gpu.on_host, given)), exact, torchs(*given, is_causal=True))


def test_opcheck(put):
    given = [put(torch.randn(1, 6, 2, 8).half()).requires_grad_() for _ in range(3)]
    mask, sinks = (put(torch.randn(shape)).requires_grad_() for shape in ((6, 6), (2,)))
    offsets, seed = put(torch.tensor([0, 2, 6]).int()), put(torch.tensor([3]))
    is_seen = put(torch.arange(6)[None] != 1)
    plain, unusual = (None, None, 0, False, 0.0, 0.0, True), (0.3, 2, 1, True, 5.0, 0.25, True)
    for others in [
        (mask, is_seen, None, None, None, sinks, seed, *unusual, False, False, True),
        (None, None, offsets, offsets, None, None, None, *plain, False, False, True),
        (*[None] * 7, *plain, True, False, False),
    ]:
        torch.library.opcheck(torch.ops.opkiln.flash_attention.default, (*given, *others))
    problem = *(x.detach() for x in (*given, mask)), *[None] * 4, sinks.detach(), None
    problem = *problem, *plain, False, False, True
    output, _, statistics = torch.ops.opkiln.flash_attention(*problem)
    arguments = *problem, output, statistics, output, True, True
    torch.library.opcheck(torch.ops.opkiln.flash_attention_backward.default, arguments)


def transposed(query, key, value):
    return causal(
        *(each.transpose(1, 2).contiguous().transpose(1, 2) for each in (query, key, value))
    )


def folded(query, key, value):
    return ours(query[None], key[0], value[0, :1], query[..., :1] * key[..., :1].mT)[0]


def packed(query, key, value):
    offsets = torch.arange(3, dtype=torch.int32, device=query.device) * 9
    rows = (each[:1].transpose(1, 2) for each in (query, key, value))
    output, _ = _flash.attention(*rows, query_offsets=offsets, key_offsets=offsets, window=(4, 0))
    return output.transpose(1, 2).expand_as(query)


@pytest.mark.parametrize("function", [transposed, folded, packed])
def test_it_compiles_whole_for_any_length(gpu, function):
    torch.compiler.reset()
    backend = "aot_eager" if isinstance(gpu, MockGpu) else "inductor"
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for length in (20, 37):
        given = inputs(gpu.on_gpu, length)
        results = [attention.with_gradients(each, given, given[0]) for each in (compiled, function)]
        torch.testing.assert_close(*results, rtol=0.016, atol=0.016)


def test_compiled_dropout_draws_anew_at_each_call(gpu):
    torch.compiler.reset()
    compiled, given = torch.compile(ours, fullgraph=True, backend="aot_eager"), inputs(gpu.on_gpu)
    assert not torch.equal(compiled(*given, None, 0.5), compiled(*given, None, 0.5))


def test_autocast_narrows_and_gives_gradients_in_float32(gpu):
    given = [*inputs(gpu.on_gpu, dtype=torch.float32), gpu.on_gpu(torch.randn(20, 20))]
    with torch.autocast(gpu.device.type, torch.bfloat16):
        output, *grads = attention.with_gradients(ours, given, given[0])
    assert {each.dtype for each in grads} == {torch.float32}
    assert torch.equal(output, ours(*(x.bfloat16() for x in given[:3]), given[3]))


def test_a_replayed_graph_reads_the_new_values_and_mask(gpu):
    given, mask = inputs(gpu.on_gpu), gpu.on_gpu(torch.rand(20, 20) < 0.5)
    with gpu.capture() as replay:
        output = ours(*given, mask)
    given[0].mul_(2)
    mask.logical_not_()
    replay()
    assert torch.equal(output, ours(*given, mask))


def test_a_second_derivative_is_refused(gpu):
    query, key, value = inputs(gpu.on_gpu)
    loss = ours(query.requires_grad_(), key, value).square().sum()
    (grad,) = torch.autograd.grad(loss, query, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        grad.sum().backward()


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q, k, v: (q, None, v), TypeError, "key must be a tensor, not NoneType"),
        (lambda q, k, v: (q, k.half(), v), TypeError, "key must be bfloat16, not"),
        (lambda q, k, v: (q.double(), k, v), TypeError, "query must be float32, float16 or"),
        (lambda q, k, v: (q[0, 0, 0], k, v), ValueError, "need a length and a head size"),
        (lambda q, k, v: (q, k[..., :8], v), ValueError, "key must have the head size of query"),
        (lambda q, k, v: (q, k, v[:, :, 1:]), ValueError, "value must have the length of key"),
        (lambda q, k, v: (q, k, v.repeat(1, 1, 1, 17)), ValueError, "from 1 to 256"),
        (lambda q, k, v: (q.repeat(2, 1, 1, 1), k, v), ValueError, "batch dimensions"),
        (lambda q, k, v: (q.repeat(1, 2, 1, 1), k, v), ValueError, "or with enable_gqa divide"),
        (lambda q, k, v: (q[:, :, :1].expand(2, 2, 2**28 + 1, 16), k, v), ValueError, r"2\^28"),
        (lambda q, k, v: (q, k, v, q), ValueError, "attn_mask must broadcast to"),
        (lambda q, k, v: (q, k, v, q[..., :1].long()), TypeError, "attn_mask must be bool, "),
        (lambda q, k, v: (q, k, v, None, 1.5), ValueError, "dropout_p must be from 0 to 1"),
        (lambda q, k, v: (q, k, v, None, "0.1"), TypeError, "dropout_p must be a number"),
        (lambda q, k, v: (q, k, v, None, 0, False, math.nan), ValueError, "scale must be a finite"),
    ],
)
def test_what_is_refused_is_also_foreseen(gpu, change, error, message):
    given = inputs(gpu.on_gpu)
    assert _flash.why_not_sdpa(*given) is None
    changed = change(*given)
    assert _flash.why_not_sdpa(*changed)
    with pytest.raises(error, match=message):
        ours(*changed[:6], scale=changed[6] if len(changed) > 6 else None)


@pytest.mark.launches_nothing
def test_tensors_on_two_devices_are_refused(gpu):
    query, key, value = inputs()
    with pytest.raises(ValueError, match="key must be on GPU 0 like query"):
        ours(gpu.on_gpu(query), gpu.on_host(key), gpu.on_gpu(value))
