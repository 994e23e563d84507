"""Every public function under torch's transforms: dynamic shapes, tracing and batched gradients."""

import pytest
import torch

from opkiln import ops
from opkiln.nn import FP6Linear


def blocks(length):
    return (length + 15) // 16


def sparse(x, y, layout):
    q, k = x[None].half(), y[None].half()
    pair = x[..., :1] * y[..., :1].mT
    return ops.block_sparse_attention(q, k, k, layout, 16, mask_bias=y[0, :, 0], pair_bias=pair)


def evoformer(x, y, layout):
    q, k = (each.transpose(0, 1)[None, None].half() for each in (x, y))
    pair = x[..., :1] * y[..., :1].mT
    return ops.evoformer_attention(q, k, k, mask_bias=y[0, :, 0], pair_bias=pair)


def flash(x, y, _):
    q, k = x[None].half(), y[None].half()
    return ops.scaled_dot_product_attention(q, k, k, x[..., :1] * y[..., :1].mT, is_causal=True)


def round_trip(x, *arguments, **options):
    return x * ops.dequantize(ops.quantize(x, *arguments, **options))


# Each takes two tensors `[heads, length, width]`, and a layout for blocks of 16.
FUNCTIONS = {
    "rms_norm": lambda x, y, _: ops.rms_norm(x, x.shape[-1], y[0, 0]),
    "layer_norm": lambda x, y, _: ops.layer_norm(x, x.shape[1:], y[0], y[1]),
    "add_rms_norm": lambda x, y, _: sum(ops.add_rms_norm(x, y, [x.size(-1)])),
    "add_layer_norm": lambda x, y, _: sum(ops.add_layer_norm(x, y, x.shape[-1:], y[0, 0])),
    "softmax": lambda x, y, _: ops.softmax(x, 1) * ops.softmax(y, -1),
    "bias_activation": lambda x, y, _: ops.bias_activation(x, y[0, 0], "silu"),
    "swiglu": lambda x, y, _: ops.swiglu(x, y),
    "geglu": lambda x, y, _: ops.geglu(x, y, "tanh"),
    "quantize": lambda x, y, _: round_trip(x, "int4", symmetric=False) + round_trip(y, "e3m2"),
    "quantize_groups": lambda x, y, _: y * round_trip(x, group_size=x.shape[1]),
    "evoformer_attention": evoformer,
    "block_sparse_attention": sparse,
    "block_sparse_attention_shared": lambda x, y, layout: sparse(x, y, layout[0]),
    "scaled_dot_product_attention": flash,
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def inputs(gpu, heads, length, width):
    x, y = (gpu.on_gpu(torch.randn(heads, length, width)).requires_grad_() for _ in range(2))
    return x, y, gpu.on_gpu(torch.ones(heads, blocks(length), blocks(length)).tril().bool())


def with_gradients(function, x, y, *others):
    output = function(x, y, *others)
    return output, *torch.autograd.grad(output.float().square().sum(), (x, y))


def compile_afresh(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def never_recompiling():
    return torch._dynamo.config.patch(error_on_recompile=True)


@each_function
def test_each_size_may_change_after_it_has_compiled(gpu, function):
    """The second length has as many blocks as the first, so only some sizes turn symbolic."""
    compiled = compile_afresh(function, backend="eager")
    for shape in [(2, 20, 8), (2, 23, 8), (3, 37, 12)]:
        tensors = inputs(gpu, *shape)
        torch.testing.assert_close(compiled(*tensors), function(*tensors))


@each_function
def test_one_dynamic_graph_serves_every_length(gpu, function):
    compiled = compile_afresh(function, dynamic=True)
    for length in (52, 55, 70):
        tensors = inputs(gpu, 2, length, 8)
        expected = with_gradients(function, *tensors)
        with never_recompiling():
            torch.testing.assert_close(with_gradients(compiled, *tensors), expected)


def test_one_graph_of_fp6_serves_few_tokens_and_many(gpu):
    layer = FP6Linear.from_linear(torch.nn.Linear(72, 20, device=gpu.device)).half()
    compiled = compile_afresh(lambda x, bias: layer(x), dynamic=True)
    for tokens in (3, 5, 80):
        x = gpu.on_gpu(torch.randn(tokens, 72).half()).requires_grad_()
        expected = with_gradients(lambda x, bias: layer(x), x, layer.bias)
        with never_recompiling():
            torch.testing.assert_close(with_gradients(compiled, x, layer.bias), expected)


@each_function
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_serves_another_batch(gpu, function):
    traced = torch.jit.trace(function, inputs(gpu, 2, 20, 8), check_trace=False)
    tensors = inputs(gpu, 3, 20, 8)
    torch.testing.assert_close(traced(*tensors), function(*tensors))


@each_function
def test_gradients_may_be_batched(gpu, function):
    """A vectorized Jacobian asks for them in this way."""
    x, y, layout = inputs(gpu, 2, 5, 8)
    output = function(x, y, layout)
    grads = gpu.on_gpu(torch.randn(2, *output.shape).to(output.dtype))
    batched = torch.autograd.grad(output, (x, y), grads, retain_graph=True, is_grads_batched=True)
    for index, grad in enumerate(grads):
        expected = torch.autograd.grad(output, (x, y), grad, retain_graph=True)
        torch.testing.assert_close([each[index] for each in batched], expected)


def test_no_gradient_flows_through_a_quantizer_under_vmap(gpu):
    x = gpu.on_gpu(torch.randn(4, 32)).requires_grad_()
    output = torch.vmap(lambda row: ops.dequantize(ops.quantize(row)))(x)
    assert not output.requires_grad
    assert torch.equal(output, ops.dequantize(ops.quantize(x)))
