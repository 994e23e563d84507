import math

import pytest
import torch
from torch.nn import functional

from opkiln import ops
from tests.support import tensors
from tests.support.tensors import check_both_ways


def check_softmax(put, x, dim=-1, layouts=None):
    check_both_ways(put, lambda x: ops.softmax(x, dim), lambda x: x.softmax(dim), [x], layouts)


def test_softmax_of_random_shapes_strides_and_dtypes(put):
    for case, (shape, dtype, layouts) in enumerate(tensors.random_cases(40, seed=0)):
        dim = case // 2 % len(shape) if case % 3 == 0 else -1
        check_softmax(put, (3 * torch.randn(shape)).to(dtype), dim, layouts)


@pytest.mark.parametrize("width", [16384, 32768, 32776, 50257])
def test_softmax_of_long_rows(gpu, width):
    check_softmax(gpu.on_gpu, torch.randn(2, width).bfloat16())


@pytest.mark.parametrize("width", [8, 9])
def test_softmax_of_extremes_is_torchs(put, width):
    x = torch.randn(6, width)
    x[0, ::2], x[1], x[2, 1], x[3, 1] = -math.inf, -math.inf, math.inf, math.nan
    x[4, 0], x[5] = 3e38, -3e38
    torch.testing.assert_close(ops.softmax(put(x), 1).cpu(), x.softmax(1), equal_nan=True)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("rank", range(5))
def test_softmax_takes_torchs_arguments(put, rank):
    x = torch.randint(-3, 3, [2, 3, 4, 5][:rank])
    actual = ops.softmax(put(x), dtype=torch.float32)
    torch.testing.assert_close(actual.cpu(), functional.softmax(x, dtype=torch.float32))
    assert actual.is_contiguous()


def test_a_gradient_that_has_no_memory(put):
    x = put(torch.tensor([-1.0, 4.0])).requires_grad_()
    ops.softmax(x, 0).sgn().sum().backward()  # The gradient of sgn is one of torch's ZeroTensors.
    assert x.grad.tolist() == [0, 0]


@pytest.mark.launches_nothing
@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty(gpu, shape):
    x = gpu.on_gpu(torch.ones(shape)).requires_grad_()
    output = ops.softmax(x, -1)
    output.sum().backward()
    assert output.shape == x.grad.shape == shape


@pytest.mark.launches_nothing
def test_bad_arguments(gpu):
    x = gpu.on_gpu(torch.ones(3, 8))
    for call, error, message in [
        (lambda: ops.softmax(x, 2), IndexError, "dim must be one of input's 2 dimensions"),
        (lambda: ops.softmax(x.long(), 1), TypeError, "input must be float32"),
        (lambda: ops.softmax(x, 1, dtype=torch.float64), TypeError, "dtype must be"),
    ]:
        with pytest.raises(error, match=message):
            call()
