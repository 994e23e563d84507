"""`DeepSpeedTransformerLayer` under the rest of torch: autograd, autocast, modes and graphs."""

import collections
import contextlib
import gc

import pytest
import torch
from torch.autograd.graph import disable_saved_tensors_hooks, save_on_cpu, saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.support.tensors import LAYOUTS, laid_out
from tests.workflows.training_layers import (
    HEADS,
    INNER,
    SAVINGS,
    WIDTH,
    assert_near,
    batch,
    both_attentions,
    both_orders,
    kept_bytes,
    new_layer,
    results,
    seeded_results,
    torchs_results,
    with_and_without_savings,
)

pytestmark = pytest.mark.usefixtures("calls")


@both_orders
@with_and_without_savings
@both_attentions
def test_the_layer_is_one_node(gpu, kind, pre_layer_norm, savings):
    layer = new_layer(gpu, dropout=0.1, pre_layer_norm=pre_layer_norm, **savings, **kind)
    x, mask, _ = batch(gpu, **kind)
    output = layer(x.requires_grad_(), mask)
    reached = {node.variable for node, _ in output.grad_fn.next_functions if node is not None}
    assert reached == {x, *layer.parameters()}


@both_orders
@with_and_without_savings
def test_the_gradients_are_those_of_the_masks_that_were_drawn(gpu, pre_layer_norm, savings):
    """The slope along each gradient, by a central difference, must be that gradient's norm."""
    layer = new_layer(gpu, dropout=0.3, pre_layer_norm=pre_layer_norm, **savings)
    x, mask, grad = batch(gpu)
    grads = seeded_results(layer, x, mask, grad)[1:]
    for tensor, its_grad in zip([x, *layer.parameters()], grads, strict=True):
        step, losses = 2e-3 * its_grad / its_grad.norm(), []
        for multiple in (1, -2, 1):
            tensor.data += multiple * step
            losses.append((seeded_results(layer, x, mask, grad)[0].double() * grad).sum().item())
        assert losses[0] - losses[1] == pytest.approx(4e-3 * its_grad.norm().item(), rel=0.02)


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(("tokens", "has_mask"), [(24, False), (24, True), (21, True)])
def test_torchs_fused_attention_has_autograds_gradients(gpu, backend, dropout, tokens, has_mask):
    """Under a mode, the layer leaves its attention to autograd."""
    layer = new_layer(gpu, dropout=dropout, hidden_size=128, heads=2)
    x, mask, grad = batch(gpu, tokens, hidden_size=128)
    tensors = x, mask if has_mask else None, grad
    with sdpa_kernel([getattr(SDPBackend, backend), SDPBackend.MATH]):
        actual = seeded_results(layer, *tensors)
        with FlopCounterMode(display=False):
            assert_near(actual, seeded_results(layer, *tensors, layer.forward))


@both_orders
@with_and_without_savings
@both_attentions
def test_a_retained_graph_serves_again_and_no_other_does(gpu, kind, pre_layer_norm, savings):
    layer = new_layer(gpu, dropout=0.3, pre_layer_norm=pre_layer_norm, **savings, **kind)
    x, mask, grad = batch(gpu, **kind)
    output, untouched = layer(x.requires_grad_(), mask), grad.clone()
    leaves = [x, *layer.parameters()]
    first = torch.autograd.grad(output, leaves, grad, retain_graph=True)
    assert_close(torch.autograd.grad(output, leaves, grad), first)
    assert torch.equal(grad, untouched)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        torch.autograd.grad(output, leaves, grad)


@both_orders
@both_attentions
def test_any_parameters_may_be_frozen(gpu, kind, pre_layer_norm):
    layer = new_layer(gpu, dropout=0.3, pre_layer_norm=pre_layer_norm, **kind)
    x, mask, grad = batch(gpu, **kind)
    _, input_grad, *expected = seeded_results(layer, x, mask, grad)
    assert_close(seeded_results(layer.requires_grad_(False), x, mask, grad)[1:], [input_grad])
    for parameter, wanted in zip(layer.parameters(), expected, strict=True):
        parameter.requires_grad_()
        torch.manual_seed(3)
        assert_close(torch.autograd.grad(layer(x, mask), parameter, grad)[0], wanted)
        parameter.requires_grad_(False)


def test_a_frozen_matrix_costs_no_memory_and_no_product(gpu):
    layer, (x, mask, grad) = new_layer(gpu), batch(gpu)

    def costs():
        output = layer(x.requires_grad_(), mask)
        with FlopCounterMode(display=False) as counter:
            output.backward(grad)
        return torch.tensor([kept_bytes(layer, x), counter.get_total_flops()])

    trained = costs()
    layer.output_w.requires_grad_(False)
    assert (trained - costs()).tolist() == [27 * INNER * 4, 2 * 27 * INNER * WIDTH]


@with_and_without_savings
def test_a_mask_may_need_a_gradient(gpu, savings):
    layer, (x, _, grad) = new_layer(gpu, **savings), batch(gpu)
    mask = torch.randn(1, HEADS, 9, 9)
    exact = mask.double().requires_grad_()
    expected = torchs_results(layer, x.cpu(), exact, grad.cpu(), torch.float64, [exact])[-1]
    leaf = gpu.on_gpu(mask).requires_grad_()
    (actual,) = torch.autograd.grad(layer.requires_grad_(False)(x, leaf), leaf, grad)
    assert_close(actual.cpu(), expected.float(), rtol=1e-4, atol=1e-4)


@both_orders
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_tensors_may_have_any_layout(gpu, pre_layer_norm, layout):
    layer, tensors = new_layer(gpu, dropout=0.3, pre_layer_norm=pre_layer_norm), batch(gpu)
    expected = seeded_results(layer, *tensors)
    for parameter in layer.parameters():
        parameter.data = laid_out(parameter.data, layout)
    actual = seeded_results(layer, *(laid_out(each, layout) for each in tensors))
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@both_orders
@both_attentions
def test_the_output_may_be_written_and_an_input_may_not(gpu, kind, pre_layer_norm):
    layer = new_layer(gpu, pre_layer_norm=pre_layer_norm, **kind)
    x, mask, grad = batch(gpu, **kind)
    doubled = seeded_results(layer, x, mask, grad, lambda *inputs: layer(*inputs).mul_(2))
    assert_close(doubled, [2 * each for each in seeded_results(layer, x, mask, grad)])
    output = layer(x, mask)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward(grad)


@both_orders
@pytest.mark.launches_nothing
@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
@both_attentions
def test_an_empty_batch_has_gradients_of_zero(gpu, kind, pre_layer_norm, shape):
    layer = new_layer(gpu, dropout=0.3, pre_layer_norm=pre_layer_norm, **kind)
    x = layer.norm_w.new_empty(*shape, layer.config.hidden_size)
    output, input_grad, *grads = seeded_results(layer, x, None, x)
    assert output.shape == input_grad.shape == x.shape
    assert_close(grads, [torch.zeros_like(each) for each in layer.parameters()])


@with_and_without_savings
@pytest.mark.parametrize("is_fused", [True, False])
@both_attentions
def test_hooks_get_all_that_is_saved(gpu, kind, savings, is_fused):
    layer = new_layer(gpu, hidden_dropout_ratio=0.3, **savings, **kind)
    x, mask, grad = batch(gpu, **kind)
    originals = []

    def pack(tensor):
        if tensor.numel():
            originals.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor.detach().clone()

    with contextlib.nullcontext() if is_fused else sdpa_kernel(SDPBackend.MATH):
        expected = seeded_results(layer, x, mask, grad)
        torch.manual_seed(3)
        with saved_tensors_hooks(pack, lambda copy: copy):
            output = layer(x.requires_grad_(), mask)
        inputs = {StorageWeakRef(each.untyped_storage()) for each in (x, mask, *layer.parameters())}
        assert all(each.expired() for each in set(originals) - inputs)
        assert_close(torch.autograd.grad(output, [x, *layer.parameters()], grad), expected[1:])
        with save_on_cpu():
            assert_close(seeded_results(layer, x, mask, grad), expected)


@both_attentions
def test_hooks_may_return_unaligned_tensors(gpu, kind):
    layer, tensors = new_layer(gpu, hidden_dropout_ratio=0.3, **kind), batch(gpu, **kind)
    expected = seeded_results(layer, *tensors)

    def pack(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor.detach())

    with sdpa_kernel(SDPBackend.MATH), saved_tensors_hooks(pack, lambda copy: copy):
        assert_near(seeded_results(layer, *tensors), expected)


@with_and_without_savings
def test_hooks_may_be_disabled_and_the_masks_stay_the_same(gpu, savings):
    layer, (x, mask, grad) = new_layer(gpu, dropout=0.3, **savings), batch(gpu)
    with sdpa_kernel(SDPBackend.MATH):
        expected = seeded_results(layer, x, mask, grad)
        with disable_saved_tensors_hooks("No hooks"):
            assert_close(seeded_results(layer, x, mask, grad), expected, rtol=1e-4, atol=1e-4)
        for is_forward_disabled in (True, False):
            contexts = [contextlib.nullcontext(), disable_saved_tensors_hooks("No hooks")]
            leaf = x.detach().requires_grad_()
            torch.manual_seed(3)
            with contexts[is_forward_disabled]:
                output = checkpoint(layer, leaf, mask, use_reentrant=True)
            with contexts[not is_forward_disabled]:
                output.backward(grad)
            assert_close([output, leaf.grad], expected[:2], rtol=1e-4, atol=1e-4)


@both_orders
@pytest.mark.parametrize("name", ["attn_qkvw", "attn_ow", "inter_w", "output_w"])
def test_a_frozen_matrix_may_be_sparse(gpu, pre_layer_norm, name):
    layer, tensors = new_layer(gpu, dropout=0.3, pre_layer_norm=pre_layer_norm), batch(gpu)
    matrix = getattr(layer, name).requires_grad_(False).relu_()
    expected = seeded_results(layer, *tensors)
    setattr(layer, name, torch.nn.Parameter(matrix.to_sparse_csr(), requires_grad=False))
    assert_close(seeded_results(layer, *tensors), expected, rtol=1e-3, atol=1e-3)


@both_orders
@with_and_without_savings
def test_a_pruned_head_is_one_whose_output_is_ignored(gpu, pre_layer_norm, savings):
    layer, tensors = new_layer(gpu, pre_layer_norm=pre_layer_norm, **savings), batch(gpu)
    kept = WIDTH - WIDTH // HEADS

    def pruned(name, tensor):
        if name.startswith("attn_qkv"):
            return tensor.unflatten(0, (3, WIDTH))[:, :kept].flatten(0, 1)
        return tensor[:, :kept].contiguous() if name == "attn_ow" else tensor

    layer.attn_ow.data[:, kept:] = 0
    names = ["output", "input", *dict(layer.named_parameters())]
    expected = list(map(pruned, names, seeded_results(layer, *tensors)))
    for name in names[2:]:
        setattr(layer, name, torch.nn.Parameter(pruned(name, getattr(layer, name).data)))
    with pytest.raises(ValueError, match="heads must divide the 28 columns of attn_ow, and is 3"):
        layer(tensors[0])
    layer.config.heads -= 1
    assert_close(seeded_results(layer, *tensors), expected, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert_close(layer(*tensors[:2]), expected[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("runs_backward", [True, False])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@both_attentions
def test_nothing_waits_for_the_garbage_collector(gpu, kind, runs_backward, dropout):
    layer, (x, mask, grad) = new_layer(gpu, dropout=dropout, **kind), batch(gpu, **kind)
    saved = []

    def pack(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            saved.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor.detach()

    with saved_tensors_hooks(pack, lambda tensor: tensor):
        output = layer(x.clone(), mask)
    gc.disable()
    try:
        if runs_backward:
            output.backward(grad)
        else:
            del output
        inputs = {StorageWeakRef(each.untyped_storage()) for each in (mask, *layer.parameters())}
        assert all(each.expired() for each in set(saved) - inputs)
    finally:
        gc.enable()


@both_attentions
def test_checkpointing_runs_the_layer_twice_and_no_more(gpu, kind):
    layer, tensors = new_layer(gpu, dropout=0.3, **kind), batch(gpu, **kind)
    runs = collections.Counter()
    layer.register_forward_pre_hook(lambda *_: runs.update(["forward"]))
    seeded_results(layer, *tensors, lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False))
    assert runs["forward"] == 2


@both_orders
@with_and_without_savings
@both_attentions
def test_parameters_may_be_freed_between_the_passes(gpu, kind, pre_layer_norm, savings):
    """ZeRO-3 swaps each parameter's data in this way."""
    layer = new_layer(gpu, dropout=0.3, pre_layer_norm=pre_layer_norm, **savings, **kind)
    x, mask, grad = batch(gpu, **kind)
    expected = seeded_results(layer, x, mask, grad)
    torch.manual_seed(3)
    output = layer(x.requires_grad_(), mask)
    for parameter in layer.parameters():
        old = StorageWeakRef(parameter.untyped_storage())
        parameter.data = parameter.data.clone()
        assert old.expired()
    assert_close(torch.autograd.grad(output, [x, *layer.parameters()], grad), expected[1:])


@both_orders
@with_and_without_savings
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_narrows_the_products_alone(gpu, pre_layer_norm, savings, input_dtype):
    layer = new_layer(gpu, pre_layer_norm=pre_layer_norm, **savings)
    x, mask, grad = batch(gpu, dtype=input_dtype)
    narrowed = torch.autocast(gpu.device.type, torch.bfloat16)
    actual = seeded_results(layer, x, mask, grad, narrowed(layer))
    assert actual[0].dtype == (input_dtype if pre_layer_norm else torch.float32)
    assert [each.dtype for each in actual[1:]] == [input_dtype] + [torch.float32] * 12
    exact, torchs = (
        torchs_results(layer, x.cpu(), mask.cpu(), grad.cpu(), dtype)
        for dtype in (torch.float64, torch.bfloat16)
    )
    for ours, wanted, theirs in zip(actual, exact, torchs, strict=True):
        assert (ours.cpu() - wanted).norm() <= 2 * (theirs - wanted).norm()
    assert (actual[0].cpu() - exact[0]).norm() > 1e-4 * exact[0].norm()


@both_attentions
def test_autocast_may_be_on_in_the_backward_pass_alone(gpu, kind):
    layer, tensors = new_layer(gpu, **kind), batch(gpu, **kind)
    expected = seeded_results(layer, *tensors)
    with torch.autocast(gpu.device.type, torch.bfloat16):
        wide = torch.autocast(gpu.device.type, enabled=False)(layer)
        assert_close(seeded_results(layer, *tensors, wide), expected)


@both_orders
def test_norms_may_stay_in_float32(gpu, pre_layer_norm):
    layer = new_layer(gpu, torch.float16, dropout=0.3, pre_layer_norm=pre_layer_norm)
    tensors = batch(gpu, dtype=torch.float16)
    expected = seeded_results(layer, *tensors)
    for name in ("norm_w", "norm_b", "attn_nw", "attn_nb", "inter_b"):
        getattr(layer, name).data = getattr(layer, name).data.float()
    assert_close([each.half() for each in seeded_results(layer, *tensors)], expected)


@both_orders
@with_and_without_savings
def test_a_mode_sees_the_products_and_changes_nothing(gpu, pre_layer_norm, savings):
    layer = new_layer(gpu, dropout=0.3, pre_layer_norm=pre_layer_norm, **savings)
    x, mask, grad = batch(gpu)
    expected = seeded_results(layer, x, mask, grad)
    leaves = [x.requires_grad_(), *layer.parameters()]
    one_pass = 2 * 27 * WIDTH * (4 * WIDTH + 2 * INNER)

    def products(counter):
        counts = counter.get_flop_counts()["Global"]
        return counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)

    torch.manual_seed(3)
    with FlopCounterMode(display=False) as counter:
        output = layer.forward(x, mask)  # torch 2.4's hooks on modules refuse autograd.grad.
    assert products(counter) == one_pass
    if not savings:  # torch's checkpointing must recompute under the same modes.
        assert_close([output, *torch.autograd.grad(output, leaves, grad)], expected)

    torch.manual_seed(3)
    output = layer(x, mask)
    with FlopCounterMode(display=False) as counter:
        assert_close(torch.autograd.grad(output, leaves, grad), expected[1:])
    assert products(counter) == 2 * one_pass


@pytest.mark.parametrize(
    ("pre_layer_norm", "savings"),
    [(True, {}), (False, dict.fromkeys(SAVINGS, True))],
    ids=["pre", "post"],
)
def test_it_compiles_whole_for_any_length(gpu, pre_layer_norm, savings):
    torch.compiler.reset()
    layer = new_layer(gpu, dropout=0.3, pre_layer_norm=pre_layer_norm, **savings)
    if savings:  # On a GPU, the compiler gives a dropout that it recomputes a generator of its own.
        layer.config.attn_dropout_ratio = 0.0
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")

    def call(x, mask):
        torch._dynamo.mark_dynamic(x, 1)
        torch._dynamo.mark_dynamic(mask, 3)
        return compiled(x, mask)

    for tokens in (9, 12):
        tensors = batch(gpu, tokens)
        with torch._dynamo.config.patch(error_on_recompile=tokens > 9):
            actual = seeded_results(layer, *tensors, call)
        assert_close(actual, seeded_results(layer, *tensors), rtol=1e-4, atol=1e-4)


def test_a_layer_with_its_own_seed_breaks_the_graph_and_keeps_its_masks(gpu):
    torch.compiler.reset()
    tensors = batch(gpu)
    expected = seeded_results(new_layer(gpu, dropout=0.3, seed=5), *tensors)
    layer = new_layer(gpu, dropout=0.3, seed=5)
    assert_close(seeded_results(layer, *tensors, torch.compile(layer, backend="eager")), expected)


@pytest.mark.real_gpu
@both_orders
def test_inductor_compiles_it(gpu, pre_layer_norm):
    torch.compiler.reset()
    layer, tensors = new_layer(gpu, pre_layer_norm=pre_layer_norm), batch(gpu)
    actual = seeded_results(layer, *tensors, torch.compile(layer, fullgraph=True))
    assert_close(actual, seeded_results(layer, *tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.launches_nothing
def test_meta_tensors(gpu):
    layer, x = new_layer(gpu, dropout=0.3).to("meta"), torch.empty(2, 5, WIDTH, device="meta")
    shapes = [each.shape for each in seeded_results(layer, x, None, x)]
    assert shapes == [each.shape for each in (x, x, *layer.parameters())]


@both_orders
def test_gradients_may_be_batched(gpu, pre_layer_norm):
    layer = new_layer(gpu, hidden_dropout_ratio=0.3, pre_layer_norm=pre_layer_norm)
    x, mask, grad = batch(gpu)
    output, leaves = layer(x.requires_grad_(), mask), [x, *layer.parameters()]
    grads = torch.stack([grad, grad.flip(0)])
    batched = torch.autograd.grad(output, leaves, grads, retain_graph=True, is_grads_batched=True)
    expected = torch.autograd.grad(output, leaves, grads[1])
    assert_close([each[1] for each in batched], expected, rtol=1e-4, atol=1e-4)


@both_attentions
def test_a_second_derivative_is_refused(gpu, kind):
    layer, (x, mask, grad) = new_layer(gpu, dropout=0.3, **kind), batch(gpu, **kind)
    expected = seeded_results(layer, x, mask, grad)[1]
    torch.manual_seed(3)
    (first,) = torch.autograd.grad(layer(x.requires_grad_(), mask), x, grad, create_graph=True)
    assert_close(first, expected)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        first.square().sum().backward()


@both_orders
@both_attentions
def test_without_gradients_it_gives_the_same(gpu, kind, pre_layer_norm):
    layer = new_layer(gpu, dropout=0.3, pre_layer_norm=pre_layer_norm, **kind)
    x, mask, grad = batch(gpu, **kind)
    expected = seeded_results(layer, x, mask, grad)[0]
    for mode in (torch.no_grad, torch.inference_mode):
        torch.manual_seed(3)
        with mode():
            assert_close(layer(x, mask), expected)


@pytest.mark.real_gpu
@both_orders
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_replayed_graph_draws_new_masks_from_torchs_seed(gpu, dtype, pre_layer_norm):
    options = {"hidden_size": 128, "heads": 2, "pre_layer_norm": pre_layer_norm}
    layer, (x, mask, grad) = new_layer(gpu, dtype, 0.3, **options), batch(gpu, 24, dtype, 128)

    def step():
        output, *grads = results(lambda x: layer(x, mask), layer.parameters(), x, grad)
        return [output.detach(), *grads]

    with gpu.new_stream():
        step()
    with gpu.capture() as replay:
        captured = step()
    torch.manual_seed(3)
    replay()
    first = [each.clone() for each in captured]
    replay()
    assert not torch.equal(captured[0], first[0])
    assert_near(first, seeded_results(layer, x, mask, grad))
