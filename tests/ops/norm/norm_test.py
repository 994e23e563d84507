import pytest
import torch
from torch.nn import functional

from opkiln import ops
from tests.support import tensors
from tests.support.tensors import DTYPES, check_both_ways

EPS = 1e-5


def torch_rms_norm(x, weight):
    """torch 2.4's own would square in 16 bits."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return functional.rms_norm(wide, weight.shape, weight.to(wide.dtype), EPS).to(x.dtype)


def torch_layer_norm(x, weight, bias):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return functional.layer_norm(wide, weight.shape, weight.to(wide), bias.to(wide), EPS).to(
        x.dtype
    )


def after_a_sum(norm):
    def function(x, residual, *weights):
        total = x + residual
        return norm(total, *weights), total

    return function


# Ours, torch's, and the numbers of matrices and of vectors that they take.
NORMS = {
    "rms": (lambda x, w: ops.rms_norm(x, w.shape, w, EPS), torch_rms_norm, 1, 1),
    "layer": (lambda x, w, b: ops.layer_norm(x, w.shape, w, b, EPS), torch_layer_norm, 1, 2),
    "add_rms": (
        lambda x, r, w: ops.add_rms_norm(x, r, w.shape, w, EPS),
        after_a_sum(torch_rms_norm),
        2,
        1,
    ),
    "add_layer": (
        lambda x, r, w, b: ops.add_layer_norm(x, r, w.shape, w, b, EPS),
        after_a_sum(torch_layer_norm),
        2,
        2,
    ),
}


def check(put, name, shape, dtype, layouts=None, *, dims=1, weight_dtype=None):
    ours, reference, matrices, vectors = NORMS[name]
    inputs = [(torch.randn(shape) + 0.5).to(dtype) for _ in range(matrices)]
    inputs += [torch.randn(shape[-dims:]).to(weight_dtype or dtype) for _ in range(vectors)]
    check_both_ways(put, ours, reference, inputs, layouts)


@pytest.mark.parametrize("name", NORMS)
def test_random_shapes_strides_and_dtypes(put, name):
    for shape, dtype, layouts in tensors.random_cases(24, seed=len(name)):
        if shape[-1] > 2:  # Below that, the gradient is nothing but rounding.
            check(put, name, shape, dtype, layouts)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("width", [16384, 16392, 32768, 32776, 70001])
def test_either_side_of_the_longest_row_that_fits_in_registers(gpu, name, width):
    check(gpu.on_gpu, name, (3, width), torch.bfloat16)


@pytest.mark.parametrize("name", ["rms", "add_layer"])
@pytest.mark.parametrize("shape", [(4500, 8), (1100, 33), (70, 768), (9, 5120)], ids=str)
def test_more_rows_than_row_groups(gpu, name, shape):
    check(gpu.on_gpu, name, shape, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_aligned_rows_take_the_tuned_kernels_with_float32_weights_too(gpu, dtype):
    check(gpu.on_gpu, "layer", (5, 64), dtype, weight_dtype=torch.float32)
    name = str(dtype).removeprefix("torch.")
    tensors.assert_launched(gpu, f"norm_{name}", f"layer_norm_backward_{name}")


def test_other_mixes_of_dtypes(put):
    check(put, "layer", (5, 64), torch.float32, weight_dtype=torch.bfloat16)
    check(put, "rms", (5, 64), torch.float16, weight_dtype=torch.bfloat16)
    x, residual = put(torch.randn(3, 8).bfloat16()), put(torch.randn(3, 8))
    output, total = ops.add_rms_norm(x, residual, 8)
    assert output.dtype == torch.float32
    assert torch.equal(total, x + residual)


@pytest.mark.parametrize("name", NORMS)
def test_over_several_dimensions(put, name):
    check(put, name, (2, 3, 4, 6), torch.float32, iter(tensors.LAYOUTS * 2), dims=2)


def test_without_weights_and_with_the_default_eps(put):
    x = [torch.randn(4, 40) * 1e-4]
    check_both_ways(
        put, lambda x: ops.rms_norm(x, [40]), lambda x: functional.rms_norm(x, [40], eps=2**-23), x
    )
    check_both_ways(
        put, lambda x: ops.layer_norm(x, 40), lambda x: functional.layer_norm(x, [40]), x
    )


def test_a_row_far_from_zero_does_not_cancel(put):
    x = 1e4 + torch.randn(4, 512)
    expected = functional.layer_norm(x.double(), [512])
    assert (ops.layer_norm(put(x), 512).cpu() - expected).abs().max() < 3e-3


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [24, 768, 5120, 1001])
def test_a_constant_row_is_zeros_and_a_nan_stays_in_its_row(put, dtype, width):
    x = torch.tensor([[100.1], [1.0], [-60_000.1]]).repeat(1, width).to(dtype)
    x[1, 5] = torch.nan
    output = ops.layer_norm(put(x), width).cpu()
    assert output[1].isnan().all()
    assert not output[::2].any()


def test_a_weight_that_was_released_or_never_loaded_is_refused(gpu):
    x, weight = gpu.on_gpu(torch.randn(2, 16)).requires_grad_(), gpu.on_gpu(torch.ones(16))
    with pytest.raises(ValueError, match="has a parameter not been loaded"):
        ops.layer_norm(x, 16, weight.to("meta"))
    with pytest.raises(ValueError, match="of 32 elements, and has one of 16"):
        torch.ops.opkiln.norm(x.view(32), None, weight, None, 1, EPS, True)
    output = ops.layer_norm(x, 16, weight)
    weight.data = weight.new_empty(0)
    with pytest.raises(ValueError, match="has it changed since it was saved"):
        output.sum().backward()


def test_either_result_alone_carries_its_gradient(put):
    x, residual = (put(torch.randn(3, 16)).requires_grad_() for _ in range(2))
    weight = put(torch.ones(16)).requires_grad_()
    ops.add_rms_norm(x, residual, 16, weight)[1].sum().backward()
    assert (x.grad == 1).all()
    assert (residual.grad == 1).all()
    assert weight.grad is None
    (actual,) = torch.autograd.grad(ops.add_rms_norm(x, residual, 16, None, EPS)[0].sum(), x)
    (expected,) = torch.autograd.grad(torch_rms_norm(x + residual, weight).sum(), x)
    torch.testing.assert_close(actual, expected)


def test_only_the_input_and_two_numbers_a_row_are_saved(put):
    x, weight = put(torch.randn(6, 64)).requires_grad_(), put(torch.ones(64)).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ops.layer_norm(x, 64, weight, weight)
    assert [each.data_ptr() for each in saved[:2]] == [x.data_ptr(), weight.data_ptr()]
    assert [each.shape for each in saved[2:]] == [(6, 2)]


@pytest.mark.parametrize("width", [264, 263])
def test_weight_gradients_have_the_same_bits_every_time(gpu, width):
    x, grad = (gpu.on_gpu(torch.randn(300, width)) for _ in range(2))
    weights = [gpu.on_gpu(torch.randn(width)).requires_grad_() for _ in range(2)]
    first, *later = (
        torch.cat(torch.autograd.grad(ops.layer_norm(x, width, *weights), weights, grad))
        for _ in range(3)
    )
    assert all(torch.equal(first, each) for each in later)


@pytest.mark.launches_nothing
@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty(gpu, shape):
    x, weight = (gpu.on_gpu(torch.ones(each)).requires_grad_() for each in (shape, shape[1:]))
    output = ops.layer_norm(x, shape[1], weight)
    output.sum().backward()
    assert output.shape == x.grad.shape == shape
    assert weight.grad.tolist() == [0] * shape[1]


@pytest.mark.launches_nothing
def test_bad_arguments(gpu):
    x, weight = gpu.on_gpu(torch.ones(3, 8)), gpu.on_gpu(torch.ones(8))
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    for arguments, error, message in [
        ((x.double(), 8), TypeError, "input must be float32, float16 or bfloat16"),
        ((x.to_sparse(), 8), TypeError, "input must be dense"),
        (([1.0], 1), TypeError, "input must be a tensor"),
        ((x, 3), ValueError, r"normalized_shape must be the last sizes of input's shape \(3, 8\)"),
        ((x, ()), ValueError, "normalized_shape"),
        ((x, 8, weight[:4]), ValueError, r"weight must have the shape \(8,\)"),
        ((x, 8, weight, weight.int()), TypeError, "bias must be float32"),
        ((x, 8, None, None, -1.0), ValueError, "eps must be"),
        ((x, 8, gpu.on_host(weight)), ValueError, "weight must be on GPU 0 like input"),
        ((freed, 8), ValueError, "input has no memory"),
    ]:
        with pytest.raises(error, match=message):
            ops.layer_norm(*arguments)
    with pytest.raises(ValueError, match="residual must have the shape"):
        ops.add_rms_norm(x, weight, 8)
    with pytest.raises(TypeError, match="residual must be a tensor"):
        ops.add_layer_norm(x, None, 8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(40,), (3, 40), (3, 13)], ids=str)
def test_gemmas_offset_and_a_weight_for_each_head(put, dtype, shape):
    def ours(x, residual, weight):
        return ops.add_rms_norm(x, residual, shape[-1], weight, 1e-5, weight_offset=1)

    def reference(x, residual, weight):
        wide = (x + residual).to(torch.promote_types(x.dtype, torch.float32))
        normalized = wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return (normalized * (1 + weight.to(wide.dtype))).to(x.dtype), x + residual

    # The longer batch has more rows than the mock has row groups, so each takes several.
    for tokens in (2, 700 if dtype == torch.bfloat16 else 5):
        inputs = [*torch.randn(2, tokens, 3, shape[-1]), torch.randn(shape) / 100]
        check_both_ways(put, ours, reference, [each.to(dtype) for each in inputs])


def test_the_dtype_of_the_output_holds_under_autocast(gpu):
    x, weight = gpu.on_gpu(torch.randn(3, 16).bfloat16()), gpu.on_gpu(torch.randn(16))
    for norm in (ops.rms_norm, ops.layer_norm):
        with torch.autocast(x.device.type, torch.bfloat16):
            narrow, wide = norm(x, 16, weight, dtype=x.dtype), norm(x, 16, weight)
        assert torch.equal(narrow, norm(x, 16, weight))
        assert (narrow.dtype, wide.dtype) == (torch.bfloat16, torch.float32)
        torch.testing.assert_close(norm(x, 16, weight, dtype=torch.float32), wide)
