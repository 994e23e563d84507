import types

import pytest
import torch
from torch.nn import functional

from opkiln import ops
from tests.support.losses import reference, targets, with_gradients
from tests.support.tensors import DTYPES, assert_accurate, laid_out

TOKENS, FEATURES, CLASSES = 600, 16, 37  # The tokens take three chunks, and the last is short.


def layer(dtype=torch.float32, tokens=TOKENS):
    shapes = (tokens, FEATURES), (CLASSES, FEATURES), (CLASSES,)
    return [(torch.randn(shape) / 2).to(dtype) for shape in shapes]


def check(
    put, inputs, target, placed=None, weight=None, layout="contiguous", chunking=None, **options
):
    def torchs(*tensors):
        return reference(functional.linear(*tensors), target, weight, **options)

    def ours(x, w, b=None):
        others = {"linear_bias": b, "weight": None if weight is None else put(weight)}
        return ops.linear_cross_entropy(
            x, w, (placed or put)(target), options=chunking, **others, **options
        )

    upstream = (3 + torch.randn(torchs(*inputs).shape)).to(inputs[0].dtype)
    actual = with_gradients(ours, [laid_out(put(each), layout) for each in inputs], upstream)
    exact = with_gradients(torchs, [each.double() for each in inputs], upstream)
    for triple in zip(actual, exact, with_gradients(torchs, inputs, upstream), strict=True):
        assert_accurate(*triple)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_any_reduction_and_upstream_gradient(put, dtype, reduction):
    check(put, layer(dtype), targets(TOKENS, CLASSES), reduction=reduction)


@pytest.mark.parametrize("kind", ["indices", "probabilities"])
@pytest.mark.parametrize("tokens", [0, 9, TOKENS])
def test_options(gpu, kind, tokens):
    options = {"label_smoothing": 0.2, "softcap": 2.0, "z_loss": 0.05, "reduction": "sum"}
    for count in (tokens, 1):
        target, weight = targets(count, CLASSES, kind), torch.rand(CLASSES)
        check(gpu.on_gpu, layer(tokens=count)[:2], target, weight=weight, **options)


@pytest.mark.parametrize("layout", ["offset", "strided", "transposed"])
def test_layouts(gpu, layout):
    check(gpu.on_gpu, layer(torch.bfloat16), targets(TOKENS, CLASSES), layout=layout)


@pytest.mark.parametrize("trained", range(3))
def test_one_gradient_alone_and_leading_dimensions(gpu, trained):
    tensors, target = [gpu.on_gpu(each) for each in layer()], gpu.on_gpu(targets(TOKENS, CLASSES))
    leaf, (x, w, b) = tensors[trained].requires_grad_(), tensors
    loss = ops.linear_cross_entropy(x.view(2, -1, FEATURES), w, target.view(2, -1), linear_bias=b)
    expected = functional.cross_entropy(functional.linear(x, w, b), target)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaf) for each in (loss, expected)))


@pytest.mark.parametrize(("reduction", "size"), [("mean", None), ("none", None), ("mean", TOKENS)])
def test_a_second_backward_pass_is_right_and_a_second_derivative_is_refused(gpu, reduction, size):
    options = types.SimpleNamespace(batch_chunk_size=size)
    leaves = [gpu.on_gpu(each).requires_grad_() for each in layer()[:2]]
    target = gpu.on_gpu(targets(TOKENS, CLASSES))
    loss = ops.linear_cross_entropy(*leaves, target, reduction=reduction, options=options).sum()
    first, second = (torch.autograd.grad(k * loss, leaves, retain_graph=True) for k in (1, 4))
    for a, b in zip(first, second, strict=True):
        torch.testing.assert_close(4 * a, b, rtol=0, atol=0)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        torch.autograd.grad(loss, leaves, create_graph=True)[0].sum().backward()


def test_the_sum_over_chunks_is_not_rounded_on_the_way(gpu):
    """In bfloat16, a sum of 2^8 times the later chunks' would swallow each of them."""
    x = torch.ones(2560, 8).bfloat16()
    x[:256] = 512
    weight = gpu.on_gpu(torch.zeros(2, 8).bfloat16()).requires_grad_()
    target = gpu.on_gpu(torch.zeros(2560, dtype=torch.long))
    ops.linear_cross_entropy(gpu.on_gpu(x), weight, target, reduction="sum").backward()
    assert weight.grad[1, 0] == torch.tensor(128 * (512 + 9.0)).bfloat16()


def test_small_float16_gradients_wait_for_the_loss_scale(gpu):
    x = gpu.on_gpu(torch.ones(300, 1).half())
    weight = gpu.on_gpu(torch.tensor([[0.0], [-18.0]]).half()).requires_grad_()
    target = gpu.on_gpu(torch.zeros(300, dtype=torch.long))
    (ops.linear_cross_entropy(x, weight, target, dtype=torch.float32) * 2**16).backward()
    assert weight.grad[1].item() == pytest.approx(2**16 * 1.523e-8, rel=0.02)


def test_autocast(gpu):
    tensors, target = [gpu.on_gpu(each) for each in layer()], gpu.on_gpu(targets(TOKENS, CLASSES))
    functions = (
        lambda x, w, b: ops.linear_cross_entropy(x, w, target, linear_bias=b),
        lambda *each: functional.cross_entropy(functional.linear(*each).float(), target),
    )
    autocast = torch.autocast(target.device.type, torch.bfloat16)
    ours, torchs = (with_gradients(autocast(f), tensors, torch.ones(())) for f in functions)
    torch.testing.assert_close(ours, torchs, rtol=0.02, atol=2e-4)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_targets_on_the_host(gpu, reduction):
    target = targets(TOKENS, CLASSES)
    check(gpu.on_gpu, layer(), target, gpu.on_host, reduction=reduction)
    x, weight, _ = map(gpu.on_gpu, layer())
    with pytest.raises(IndexError, match="has the class 37"):
        ops.linear_cross_entropy(x, weight, gpu.on_host(target.fill_(CLASSES)))


def rows_of_products(work):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        work()
    return [each.input_shapes[0][0] for each in profile.events() if each.name == "aten::mm"]


def test_logits_come_in_chunks_and_ignored_tokens_that_the_host_sees_cost_no_product(gpu):
    (x, weight, _), target = map(gpu.on_gpu, layer()), targets(TOKENS, CLASSES)
    for place, rows in (gpu.on_gpu, [256, 256, 88]), (gpu.on_host, [256, 194]):
        assert (
            rows_of_products(lambda at=place: ops.linear_cross_entropy(x, weight, at(target)))
            == rows
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_whole_batch_as_one_chunk(put, dtype, reduction):
    options = types.SimpleNamespace(batch_chunk_size=TOKENS)
    check(put, layer(dtype), targets(TOKENS, CLASSES), chunking=options, reduction=reduction)


def test_torchs_option_for_the_size_of_a_chunk(gpu):
    (x, weight, _), target = map(gpu.on_gpu, layer()), gpu.on_gpu(targets(TOKENS, CLASSES))

    def score(size):
        options = types.SimpleNamespace(batch_chunk_size=size)
        return ops.linear_cross_entropy(x, weight, target, options=options)

    assert rows_of_products(lambda: score(500)) == [384, 216]
    with pytest.raises(ValueError, match="batch_chunk_size must be positive"):
        score(0)


@pytest.mark.parametrize(("value", "is_nan"), [(-100, False), (CLASSES, True)])
def test_no_valid_target(gpu, value, is_nan):
    leaves = [gpu.on_gpu(each).requires_grad_() for each in layer()[:2]]
    loss = ops.linear_cross_entropy(*leaves, gpu.on_gpu(torch.full([TOKENS], value)))
    assert loss.isnan()
    for grad in torch.autograd.grad(loss, leaves):
        assert grad.isnan().all() if is_nan else not grad.any()


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"linear_weight": torch.ones(8, 5)}, ValueError, r"must be \[classes, features\]"),
        ({"linear_weight": torch.ones(5, 8).half()}, TypeError, "linear_weight must be float32"),
        ({"linear_bias": torch.ones(8)}, ValueError, "a value for each class"),
        ({"target": torch.arange(3)}, ValueError, "class indices of the shape"),
    ],
)
def test_bad_arguments(gpu, changes, error, message):
    given = {
        "input": torch.ones(2, 8),
        "linear_weight": torch.ones(5, 8),
        "target": torch.arange(2),
    }
    with pytest.raises(error, match=message):
        ops.linear_cross_entropy(**given | changes)
