"""The two functions of `attn_core_inplace_cuda`, against torch's autograd in float64."""

import math

import pytest
import torch

from opkiln._core import planning
from opkiln.openfold import _passes
from tests.support.tensors import DTYPES, LAYOUTS, assert_accurate, laid_out


def forward(extension, scores):
    extension.forward_(scores, math.prod(scores.shape[:-1]), scores.size(-1))


def backward(extension, weights, grad, values):
    rows = math.prod(weights.shape[:-1])
    extension.backward_(weights, grad, values, rows, weights.size(-1), values.size(-1))


def random(batch, queries, keys, width, dtype=torch.float32):
    """Returns scores, the output's gradient and values."""
    sizes = (queries, keys), (queries, width), (keys, width)
    return [torch.randn(*batch, *each).to(dtype) for each in sizes]


def with_torch(scores, grad, values):
    leaf = scores.detach().requires_grad_()
    weights = leaf.softmax(-1)
    return weights.detach(), *torch.autograd.grad(weights @ values, leaf, grad)


def check(extension, put, inputs, layout="contiguous"):
    exact, torchs = with_torch(*(each.double() for each in inputs)), with_torch(*inputs)
    scores, *factors = (laid_out(put(each), layout) for each in inputs)
    forward(extension, scores)
    assert_accurate(scores, exact[0], torchs[0])
    backward(extension, scores, *factors)
    assert_accurate(scores, exact[1], torchs[1])
    assert all(map(torch.equal, (each.cpu() for each in factors), inputs[1:]))


@pytest.fixture
def small_chunks(monkeypatch):
    """Lets small tensors be split, as large ones are."""
    monkeypatch.setattr(_passes, "_FEWEST_IN_CHUNK", 1)
    monkeypatch.setattr(_passes, "_SHARES", 3)
    planning.forget()
    yield
    planning.forget()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_numbers_of_queries_and_keys(extension, put, dtype):
    """OpenFold's own kernels need as many of each, and at most 1,024."""
    for sizes in [((2, 3), 8, 8, 4), ((3,), 5, 19, 3), ((2,), 7, 1, 8), ((), 2, 1032, 2)]:
        check(extension, put, random(*sizes, dtype))


def test_rows_too_long_for_registers(extension, gpu):
    check(extension, gpu.on_gpu, random((), 1, 32776, 2, torch.bfloat16))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_any_strides(extension, gpu, layout):
    check(extension, gpu.on_gpu, random((2,), 3, 8, 4), layout)


@pytest.mark.usefixtures("small_chunks")
def test_chunks_of_whole_matrices_and_of_parts_of_one(extension, put):
    for sizes in [((8,), 3, 8, 2), ((2,), 7, 9, 3), ((), 2, 16, 1)]:
        check(extension, put, random(*sizes))


@pytest.mark.usefixtures("small_chunks")
def test_factors_that_share_the_memory_of_the_weights(extension, gpu):
    weights = gpu.on_gpu(torch.randn(8, 8).softmax(-1))
    apart = weights.clone()
    backward(extension, apart, weights, weights)
    backward(extension, weights, weights, weights)
    assert torch.equal(weights, apart)


def test_autocast_changes_no_dtype_and_wider_values_are_rounded(extension, gpu):
    weights, grad, values = map(gpu.on_gpu, random((2,), 4, 8, 8))
    for dtype in (torch.float32, torch.bfloat16):
        expected, actual = (weights.to(dtype, copy=True) for _ in range(2))
        backward(extension, expected, grad.to(dtype), values.to(dtype))
        with torch.autocast(gpu.device.type, torch.bfloat16):
            backward(extension, actual, grad.to(dtype), values)
        assert torch.equal(actual, expected)


def test_scores_that_autograd_follows_get_their_gradient(extension, gpu):
    inputs = random((2,), 3, 8, 4)
    leaf, grad, values = map(gpu.on_gpu, inputs)
    forward(extension, scores := leaf.requires_grad_().clone())
    (scores @ values).backward(grad)
    torch.testing.assert_close((scores.cpu(), leaf.grad.cpu()), with_torch(*inputs))


def test_a_captured_graph_replays_both_passes(extension, gpu):
    inputs = random((2,), 3, 8, 4)
    scores, *factors = map(gpu.on_gpu, inputs)
    check(extension, gpu.on_gpu, inputs)  # Kernels cannot be loaded during a capture.
    with gpu.capture() as replay:
        forward(extension, scores)
        backward(extension, scores, *factors)
    replay()
    torch.testing.assert_close(scores.cpu(), with_torch(*inputs)[1])


def test_one_plan_serves_many_sizes(extension, gpu):
    check(extension, gpu.on_gpu, random((2,), 24, 24, 8))
    plans = planning.count_plans()
    check(extension, gpu.on_gpu, random((3,), 20, 28, 4))
    assert planning.count_plans() == plans


@pytest.mark.launches_nothing
@pytest.mark.parametrize("sizes", [((0,), 4, 4, 2), ((2,), 0, 4, 2), ((2,), 4, 0, 2)], ids=str)
def test_empty(extension, gpu, sizes):
    check(extension, gpu.on_gpu, random(*sizes))


@pytest.mark.launches_nothing
def test_bad_arguments_are_refused_before_anything_is_written(extension, gpu):
    inputs = random((2,), 3, 8, 4)
    x, grad, values = map(gpu.on_gpu, inputs)
    for arguments, error, message in [
        ((x, 7, 8), ValueError, r"scores must have 7 rows of 8 columns.* \(2, 3, 8\)"),
        ((x, 8, 6), ValueError, "scores must have 8 rows of 6 columns"),
        ((x.double(), 6, 8), TypeError, "scores must be float32, float16 or bfloat16"),
        ((x[:1].expand(2, 3, 8), 6, 8), ValueError, "its elements share memory"),
        ((x, grad, values, 6, 9, 4), ValueError, "weights must have 6 rows of 9 columns"),
        ((x[0, 0], grad, values, 1, 8, 4), ValueError, r"weights must be \[..., queries, keys\]"),
        ((x, grad, values, 6, 8, 5), ValueError, r"output_grad must have the shape \(2, 3, 5\)"),
        ((x, grad, values[:1], 6, 8, 4), ValueError, r"values must have the shape \(2, 8, 4\)"),
        ((x, grad, None, 6, 8, 4), TypeError, "values must be a tensor"),
        ((x, grad, gpu.on_host(values), 6, 8, 4), ValueError, "values must be on GPU 0"),
    ]:
        with pytest.raises(error, match=message):
            (extension.forward_ if len(arguments) == 3 else extension.backward_)(*arguments)
    assert torch.equal(x.cpu(), inputs[0])


@pytest.mark.real_gpu
def test_past_2_to_the_31_elements_in_little_more_memory(extension, gpu):
    inputs = random((), 384, 384, 8, torch.bfloat16)
    scores, *factors = (gpu.on_gpu(each).repeat(15_000, 1, 1) for each in inputs)
    check(extension, gpu.on_gpu, inputs)  # The first product allocates torch's workspace.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    forward(extension, scores)
    assert torch.cuda.max_memory_allocated() == before
    backward(extension, scores, *factors)
    assert torch.cuda.max_memory_allocated() - before < scores.nbytes / 30
    exact, torchs = with_torch(*(each.double() for each in inputs)), with_torch(*inputs)
    for extreme in (scores.amin(0), scores.amax(0)):
        assert_accurate(extreme, exact[1], torchs[1])
