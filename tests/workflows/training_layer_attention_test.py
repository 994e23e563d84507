"""`DeepSpeedTransformerLayer` in 16 bits, where its attention is opkiln's own."""

import functools

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from opkiln.ops._dropout import new_keys
from tests.support.tensors import LAYOUTS, assert_launched, laid_out
from tests.workflows.training_layers import (
    HEADS,
    OWN_ATTENTION,
    SAVINGS,
    assert_near,
    batch,
    both_orders,
    check,
    new_layer,
    padding,
    seeded_results,
    with_and_without_savings,
)

pytestmark = pytest.mark.usefixtures("calls")

WIDTH = OWN_ATTENTION["hidden_size"]


def half_layer(gpu, dropout=0.3, **options):
    return new_layer(gpu, dropout=dropout, **OWN_ATTENTION, **options)


def half_batch(gpu, tokens=9):
    return batch(gpu, tokens, **OWN_ATTENTION)


@both_orders
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_output_and_every_gradient(gpu, dtype, pre_layer_norm):
    layer = new_layer(gpu, dtype, hidden_size=WIDTH, pre_layer_norm=pre_layer_norm)
    check(gpu, layer, 70, padding(70))
    check(gpu, layer, 1, None)
    check(gpu, layer, 21, torch.full((1, 1, 21, 21), -torch.inf).triu(1))
    check(gpu, layer, 16, torch.randn(3, HEADS, 16, 16).to(dtype), grads=[])
    assert_launched(gpu, f"attention_key_grads_{str(dtype).removeprefix('torch.')}_16")


@both_orders
@with_and_without_savings
@pytest.mark.parametrize("hidden_dropout_ratio", [0.0, 0.3])
def test_the_node_has_autograds_gradients(gpu, pre_layer_norm, savings, hidden_dropout_ratio):
    """Under a mode, the layer calls an op for each step, which autograd differentiates."""
    options = savings | {"hidden_dropout_ratio": hidden_dropout_ratio}
    layer, tensors = half_layer(gpu, pre_layer_norm=pre_layer_norm, **options), half_batch(gpu)
    actual = seeded_results(layer, *tensors)
    with FlopCounterMode(display=False):
        assert_near(actual, seeded_results(layer, *tensors, layer.forward))
    assert (layer.eval()(*tensors[:2]) - actual[0]).abs().mean() > 0.01


@pytest.mark.parametrize("shape", [(3, 1, 1, 9), (1, HEADS, 9, 9), (3, 1, 9, 9), (1, 9)], ids=str)
def test_a_computed_mask_has_the_same_gradient_under_checkpointing(gpu, shape):
    """The first of a reentrant checkpoint's runs cannot tell that the mask will need one."""
    layer, (x, _, grad) = half_layer(gpu), half_batch(gpu)
    bias = gpu.on_gpu(torch.randn(shape))

    def run(call):
        leaf = bias.clone().requires_grad_()
        torch.manual_seed(3)
        output = call(lambda leaf: layer.forward(x, 2 * leaf), leaf)
        output.backward(grad)
        return output, leaf.grad

    actual = run(lambda function, leaf: function(leaf))
    assert_close(run(functools.partial(checkpoint, use_reentrant=True)), actual)
    with FlopCounterMode(display=False):
        assert_near(actual, run(lambda function, leaf: function(leaf)))


def test_a_sequence_that_is_all_padding_is_as_if_unmasked(gpu):
    layer, (x, mask, grad) = half_layer(gpu), half_batch(gpu)
    hidden = seeded_results(layer, x, torch.zeros_like(mask, dtype=torch.bool), grad)
    assert_near(hidden, seeded_results(layer, x, None, grad))
    assert_close(seeded_results(layer, x, torch.full_like(mask, -torch.inf), grad), hidden)


def test_a_mode_or_a_batch_of_gradients_may_meet_the_backward_pass(gpu):
    layer, (x, mask, grad) = half_layer(gpu), half_batch(gpu)
    output, leaves = layer(x.requires_grad_(), mask), [x, *layer.parameters()]
    gradients = functools.partial(torch.autograd.grad, output, leaves, retain_graph=True)
    expected = gradients(grad)
    with FlopCounterMode(display=False):
        assert_near(gradients(grad), expected)
    batched = gradients(torch.stack([grad.flip(0), grad]), is_grads_batched=True)
    assert_near([each[1] for each in batched], expected)


def test_flop_counter_mode_counts_the_attention(gpu):
    layer, (x, mask, grad) = half_layer(gpu), half_batch(gpu)
    with FlopCounterMode(display=False) as counter:
        layer.forward(x, mask).backward(grad)
    counts, product = counter.get_flop_counts()["Global"], 2 * 3 * 9 * 9 * WIDTH
    assert counts[torch.ops.opkiln.self_attention] == 2 * product
    assert counts[torch.ops.opkiln.self_attention_backward] == 5 * product


@both_orders
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_tensors_may_have_any_layout(gpu, pre_layer_norm, layout):
    layer, tensors = half_layer(gpu, pre_layer_norm=pre_layer_norm), half_batch(gpu)
    expected = seeded_results(layer, *tensors)
    assert_near(seeded_results(layer, *(laid_out(each, layout) for each in tensors)), expected)


@with_and_without_savings
def test_autocast_brings_a_float32_layer_here(gpu, savings):
    layer = new_layer(gpu, dropout=0.3, hidden_size=WIDTH, **savings)
    tensors, narrowed = (
        batch(gpu, hidden_size=WIDTH),
        torch.autocast(gpu.device.type, torch.float16),
    )
    actual = seeded_results(layer, *tensors, narrowed(layer))
    assert_near(seeded_results(layer.half(), *(each.half() for each in tensors)), actual)


def test_the_op_passes_opcheck(gpu):
    packed, mask = (
        gpu.on_gpu(torch.randn(shape).half()).requires_grad_()
        for shape in [(2, 5, 48), (2, 1, 5, 5)]
    )
    arguments = packed, mask, new_keys(1, gpu.device), 2, 0.3
    results = torch.library.opcheck(torch.ops.opkiln.self_attention.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.fixture
def traced_as_on_a_gpu(monkeypatch):
    """The compiler would take the mock's tensors for the CPU's."""
    monkeypatch.setattr("opkiln._core.custom_op.is_on_gpu", lambda tensor: True)


@pytest.mark.usefixtures("traced_as_on_a_gpu")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_and_an_export_serve_other_shapes(gpu):
    layer = half_layer(gpu).eval().requires_grad_(False)
    x, other = (gpu.on_gpu(torch.randn(*shape, WIDTH).half()) for shape in [(2, 3), (3, 2)])
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    exported = torch.export.export(layer, (x,), dynamic_shapes=(sizes,))
    for function in (exported.module(), torch.jit.trace(layer, x, check_trace=False)):
        assert_close(function(other), layer(other))


@pytest.mark.usefixtures("traced_as_on_a_gpu")
@pytest.mark.parametrize(
    ("savings", "backend"),
    [
        ({}, "aot_eager"),
        pytest.param(dict.fromkeys(SAVINGS, True), "inductor", marks=pytest.mark.real_gpu),
    ],
    ids=["aot_eager", "inductor"],
)
def test_it_compiles_whole_for_any_length(gpu, savings, backend):
    torch.compiler.reset()
    # Inductor has its own random numbers.
    layer = half_layer(gpu, 0.3 if backend == "aot_eager" else 0.0, **savings)
    compiled = torch.compile(layer, fullgraph=True, backend=backend)

    def call(x, mask):
        torch._dynamo.mark_dynamic(x, 1)
        torch._dynamo.mark_dynamic(mask, 3)
        return compiled(x, mask)

    for tokens in (9, 70):
        tensors = half_batch(gpu, tokens)
        with torch._dynamo.config.patch(error_on_recompile=tokens > 9):
            actual = seeded_results(layer, *tensors, call)
        assert_near(actual, seeded_results(layer, *tensors))
