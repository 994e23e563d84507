"""FP6Linear against float64. This runs on each family of matrix instructions."""

import pytest
import torch
from torch.nn import functional

from opkiln.nn import FP6Linear
from tests.support import fp6
from tests.support.tensors import assert_accurate

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def test_every_code_at_every_place_of_a_panel(gpu, dtype):
    linear = fp6.exact_linear(65, 64, bias=False)
    linear.weight[:, :64] = fp6.VALUES[(torch.arange(64)[:, None] + 3 * torch.arange(64)) % 64]
    linear.weight[:, 64], weight = 28, linear.weight.data
    layer = FP6Linear.from_linear(linear.to(gpu.device))
    assert torch.equal(layer(gpu.on_gpu(torch.eye(64, 65).to(dtype))).cpu(), weight.t()[:64])
    assert torch.equal(layer.dequantize(dtype=dtype).cpu(), weight)


@pytest.mark.parametrize(
    ("tokens", "features", "channels"),
    [(1, 1, 1), (3, 2120, 17), (16, 64, 130), (21, 203, 70), (65, 203, 70)],
)
def test_any_shape_with_its_gradients(gpu, dtype, tokens, features, channels):
    linear = fp6.exact_linear(features, channels)
    x, grad = torch.randn(tokens, features).to(dtype), torch.randn(tokens, channels).to(dtype)

    def results(function, *leaves):
        output = function(*(each.requires_grad_() for each in leaves))
        return [output, *torch.autograd.grad(output, leaves, grad.to(output))]

    def reference(dtype):
        weight, leaves = linear.weight.to(dtype), [e.to(dtype, copy=True) for e in (x, linear.bias)]
        return results(lambda x, bias: functional.linear(x, weight, bias), *leaves)

    exact, torchs = reference(torch.float64), reference(dtype)
    layer = FP6Linear.from_linear(linear.to(gpu.device)).to(dtype)
    actual = results(lambda x, bias: layer(x), gpu.on_gpu(x), layer.bias)
    for three in zip(actual, exact, torchs, strict=True):
        assert_accurate(*three)
