"""Each function under the rest of torch: the compiler, autocast, streams and graphs."""

import concurrent.futures

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch.autograd import forward_ad

from opkiln import ops
from tests.support.gpus import MockGpu


def attend(x, w):
    heads = [each[None, None].bfloat16() for each in (x, x * w, x)]
    return ops.scaled_dot_product_attention(*heads, is_causal=True)[0, 0].to(x.dtype)


def rotate(x, w):
    query, key = ops.rope(x[None, None], (x * w)[None, None], x.detach().cos(), x.detach().sin())
    return (query + key)[0, 0]


def score(x, w):
    target = (x[:, 0] > 0).long()
    frozen = x.new_ones(3, 16).cumsum(0) / 16  # With a frozen weight, any batch is in chunks.
    each = ops.linear_cross_entropy(x * w, frozen, target, reduction="none", softcap=9.0)
    mean = ops.linear_cross_entropy(x, frozen, target) + ops.cross_entropy(
        x * w, target, z_loss=0.1
    )
    return (x + (each[:, None] + mean) / 16).to(x.dtype)


OBJECTIVE = None, 3, 0.1, 2.0, 0.0  # The weights, ignore_index, smoothing, soft cap and z-loss.

# Each takes a matrix and a vector.
FUNCTIONS = {
    "rms_norm": lambda x, w: ops.rms_norm(x, w.shape, w),
    "layer_norm": lambda x, w: ops.layer_norm(x, w.shape, w, w),
    "add_rms_norm": lambda x, w: sum(ops.add_rms_norm(x, 2 * x, w.shape, w)),
    "add_layer_norm": lambda x, w: ops.add_layer_norm(x, x, w.shape, None, w)[0],
    "softmax": lambda x, w: ops.softmax(x * w, 0),
    "bias_activation": lambda x, w: ops.bias_activation(x, w, "gelu"),
    "swiglu": lambda x, w: ops.swiglu(x, x * w),
    "quantize": lambda x, w: x * w * ops.dequantize(ops.quantize(x, "e4m3")),
    "scaled_dot_product_attention": attend,
    "rope": rotate,
    "cross_entropy": score,
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def inputs(put, rows=5, dtype=torch.float32):
    return [put(torch.randn(shape).to(dtype)).requires_grad_() for shape in ((rows, 16), (16,))]


def with_gradients(function, x, w):
    output = function(x, w)
    return [output, *torch.autograd.grad(output.square().sum(), (x, w))]


def test_opcheck(put):
    x, w = inputs(put)
    y, plain = x.detach().clone().requires_grad_(), x.detach()
    statistics, quantized = plain[:, :2].contiguous(), ops.quantize(plain, "int4")
    heads, objective = x.detach()[None, None].requires_grad_(), (put(torch.arange(5)), *OBJECTIVE)
    cases = [
        ("rope", heads, None, plain, plain, 16, True, False),
        ("cross_entropy", x, *objective, "mean"),
        ("cross_entropy_backward", plain, *objective, statistics, plain[:, 0], None),
        ("linear_cross_entropy", plain, plain, plain[:, 0], *objective, "sum", None, [True] * 3, 0),
        ("linear_cross_entropy_backward", plain, plain[0, 0], None, 0.5, torch.float16),
        ("norm", x, None, y, None, 1, 1e-5, False, 1.0, torch.float16),
        ("norm", x, None, w, None, 1, 1e-5, False),
        ("norm", x.detach().t().requires_grad_(), None, None, None, 2, 1e-5, True),
        ("norm", x, y, w, w.detach().clone().requires_grad_(), 1, 1e-5, True),
        ("norm_backward", plain, 1, plain, plain, plain[0], statistics, True, x.dtype, None),
        ("softmax", x),
        ("softmax_backward", plain, plain),
        ("activation", x, w, None, "gelu"),
        ("activation", x, None, y, "silu"),
        ("activation_backward", plain, plain[0], None, plain, "relu"),
        ("quantize", plain, "e3m2", 8, False),
        ("dequantize", quantized.codes, quantized.scales, "int4", 16, torch.float16),
    ]
    for name, *arguments in cases:
        torch.library.opcheck(getattr(torch.ops.opkiln, name).default, tuple(arguments))


@each_function
def test_it_compiles_whole_for_any_number_of_rows(gpu, function):
    torch.compiler.reset()
    # For CPU tensors, inductor would need a C++ compiler.
    backend = "aot_eager" if isinstance(gpu, MockGpu) else "inductor"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for rows in (5, 7):
        x, w = inputs(gpu.on_gpu, rows)
        torch.testing.assert_close(with_gradients(compiled, x, w), with_gradients(function, x, w))


@pytest.mark.launches_nothing
@each_function
def test_meta_tensors(gpu, function):
    output = function(torch.empty(5, 16, device="meta"), torch.empty(16, device="meta"))
    assert (output.shape, output.is_meta) == ((5, 16), True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in list(FUNCTIONS)[:5]] + [("bias_activation", torch.bfloat16)],
)
def test_autocast_widens_what_torch_widens(gpu, name, dtype):
    x, w = inputs(gpu.on_gpu, dtype=torch.bfloat16)
    with torch.autocast(gpu.device.type, torch.bfloat16):
        output, x_grad, w_grad = with_gradients(FUNCTIONS[name], x, w)
    assert (output.dtype, x_grad.dtype, w_grad.dtype) == (dtype, x.dtype, w.dtype)
    expected = FUNCTIONS[name](x.float(), w.float())
    torch.testing.assert_close(output.float(), expected, rtol=0.02, atol=0.02)


def test_autocast_leaves_the_sum_and_the_host_alone(gpu):
    x = torch.ones(2, 8).bfloat16()
    with torch.autocast(gpu.device.type, torch.bfloat16):
        output, total = ops.add_rms_norm(gpu.on_gpu(x), gpu.on_gpu(x), 8)
    assert (output.dtype, total.dtype) == (torch.float32, x.dtype)
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.softmax(gpu.on_host(x), 1).dtype == x.dtype


@each_function
def test_a_replayed_graph_reads_the_new_values(gpu, function):
    target, ones = gpu.on_gpu(torch.arange(5)), gpu.on_gpu(torch.ones(5, 2))
    dtype = torch.bfloat16 if function is attend else torch.float32
    x, w = (each.detach() for each in inputs(gpu.on_gpu, dtype=dtype))
    if isinstance(gpu, MockGpu):  # It replays only our kernels, so those must be all there are.
        function = {
            FUNCTIONS["add_rms_norm"]: lambda x, w: ops.add_rms_norm(x, x, w.shape, w)[0],
            FUNCTIONS["softmax"]: lambda x, w: ops.softmax(x, 1),
            FUNCTIONS["swiglu"]: lambda x, w: ops.swiglu(x, x),
            FUNCTIONS["quantize"]: lambda x, w: ops.dequantize(ops.quantize(x, "e4m3")),
            attend: lambda x, w: ops.scaled_dot_product_attention(x, x, x),
            rotate: lambda x, w: ops.rope(x[None, None], None, x, x)[0],
            score: lambda x, w: torch.ops.opkiln.cross_entropy_backward(
                x, target, *OBJECTIVE, ones, w[0], None
            ),
        }.get(function, function)
    if function is score:  # cuBLAS cannot start up during a capture.
        function(x, w)
    with gpu.capture() as replay:
        output = function(x, w)
    x.copy_(torch.randn(x.shape))
    replay()
    assert torch.equal(output, function(x, w))


def test_a_side_stream_is_followed_and_not_waited_for(gpu):
    x, zeros = gpu.on_gpu(torch.tensor([-2.0, 3.0])), gpu.on_gpu(torch.zeros(2))
    ops.bias_activation(x, zeros, "relu")
    with gpu.new_stream() as stream, gpu.busy():
        filled = ops.bias_activation(x, x, "identity")
        output = ops.bias_activation(filled, zeros, "relu")
    assert output.tolist() == [0, 6]
    if isinstance(gpu, MockGpu):
        assert [launch.stream for launch in gpu._machine.launches] == [0, stream, stream]


def test_from_other_threads(gpu):
    x, w = inputs(gpu.on_gpu)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda function: function(x, w), FUNCTIONS.values()))
    for result, function in zip(results, FUNCTIONS.values(), strict=True):
        assert torch.equal(result, function(x, w))


def test_inference_mode_checkpointing_and_vmap(gpu):
    function, (x, w) = FUNCTIONS["layer_norm"], inputs(gpu.on_gpu)
    expected = with_gradients(function, x, w)
    with torch.inference_mode():
        assert torch.equal(function(x.clone(), w), expected[0])

    def checkpointed(x, w):
        return torch.utils.checkpoint.checkpoint(function, x, w, use_reentrant=False)

    torch.testing.assert_close(with_gradients(checkpointed, x, w), expected)
    torch.testing.assert_close(torch.vmap(function, (0, None))(x, w), expected[0])


@pytest.mark.parametrize("name", ["rms_norm", "softmax", "swiglu"])
def test_derivatives_that_we_lack_are_refused(gpu, name):
    x, w = inputs(gpu.on_gpu)
    (grad,) = torch.autograd.grad(FUNCTIONS[name](x, w).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        grad.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        FUNCTIONS[name](forward_ad.make_dual(x.detach(), x.detach()), w.detach())


@pytest.mark.real_gpu
def test_offsets_past_32_bits(gpu):
    x = torch.zeros(2**23 + 16, 256, dtype=torch.bfloat16, device=gpu.device)
    x[-1] = 1
    ones = x[-1].clone()
    for function, last in [
        (lambda: ops.rms_norm(x, 256, ones), 1),
        (lambda: ops.rms_norm(x[:, 1:], 255), 1),
        (lambda: ops.swiglu(x, x), 0.73046875),
        (lambda: ops.bias_activation(x, 0 * ones, "relu"), 1),
        (lambda: ops.dequantize(ops.quantize(x, "e4m3")), 1),
        (lambda: ops.dequantize(ops.quantize(x, "int8", symmetric=False)), 1),
    ]:
        output = function()
        assert (output[-1] == last).all()
        assert not output[:-1].any()
        del output
    weight = ones.requires_grad_()
    (grad,) = torch.autograd.grad(ops.rms_norm(x, 256, weight), weight, x)
    assert (grad == 1).all()


@each_function
def test_an_export_takes_any_number_of_rows(gpu, function):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return function(x, w)

    x, w = (each.detach() for each in inputs(gpu.on_gpu))
    shapes = {0: torch.export.Dim("rows", max=999)}, None
    program = torch.export.export(Model(), (x, w), dynamic_shapes=shapes, strict=False)
    assert torch.equal(program.module()(x[:3], w), function(x[:3], w))


@each_function
def test_the_backward_pass_of_an_eager_call_compiles_whole(gpu, function):
    torch.compiler.reset()
    x, w = inputs(gpu.on_gpu)
    expected = with_gradients(function, x, w)[1:]
    loss = function(x, w).square().sum()
    enable = getattr(compiled_autograd, "_enable", None) or compiled_autograd.enable
    with enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close([x.grad, w.grad], expected)
