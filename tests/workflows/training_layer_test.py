"""`DeepSpeedTransformerLayer` against torch's encoder layer. Older releases run these too."""

import functools
import itertools
import types

import deepspeed
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from opkiln._core import planning
from tests.support.gpus import MockGpu
from tests.support.tensors import DTYPES, assert_launched
from tests.workflows import engines
from tests.workflows.training_layers import (
    INNER,
    SAVINGS,
    WIDTH,
    batch,
    both_attentions,
    check,
    kept_bytes,
    new_layer,
    padding,
)

pytestmark = pytest.mark.usefixtures("calls")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pre_layer_norm", [True, False])
@pytest.mark.parametrize("stochastic_mode", [False, True])
def test_the_output_and_every_gradient(gpu, dtype, pre_layer_norm, stochastic_mode):
    layer = new_layer(gpu, dtype, pre_layer_norm=pre_layer_norm, stochastic_mode=stochastic_mode)
    check(gpu, layer, 16, padding(16))
    check(gpu, layer, 7, None)
    check(gpu, layer, 21, torch.full((1, 1, 21, 21), -torch.inf).triu(1))
    assert_launched(gpu, "column_sums", "layer_norm_backward_streamed")


@pytest.mark.parametrize("pre_layer_norm", [True, False])
@pytest.mark.parametrize("chosen", itertools.product([False, True], repeat=3))
def test_the_memory_options_on_both_ways_in(gpu, calls, pre_layer_norm, chosen):
    options = dict(zip(SAVINGS, chosen, strict=True))
    layer = new_layer(gpu, pre_layer_norm=pre_layer_norm, **options)
    check(gpu, layer, 13, padding(13))
    check(gpu, layer, 13, padding(13), grads=[])
    assert {"transformer.forward_fp32", "transformer.backward_fp32"} <= calls


@pytest.mark.launches_nothing
@pytest.mark.parametrize("pre_layer_norm", [True, False])
def test_on_the_cpu(gpu, monkeypatch, pre_layer_norm):
    if isinstance(gpu, MockGpu):
        monkeypatch.setattr("tests.mock_device.memory.default", None)
    host = types.SimpleNamespace(device="cpu", on_gpu=torch.clone)
    check(host, new_layer(host, pre_layer_norm=pre_layer_norm), 13, padding(13))


@both_attentions
def test_new_lengths_need_no_new_plans(gpu, kind):
    layer = new_layer(gpu, dropout=0.1, **kind)

    def plans_after(*shapes):
        for shape in shapes:
            x = torch.randn(*shape, layer.config.hidden_size, dtype=layer.norm_w.dtype)
            layer(gpu.on_gpu(x)).square().mean().backward()
        return planning.count_plans()

    assert plans_after((2, 9)) == plans_after((2, 10), (3, 17), (5, 4))


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("pre_layer_norm", [True, False])
@pytest.mark.parametrize("is_narrowed", [False, True], ids=["torch's", "opkiln's"])
def test_zero_3_trains_as_torch_does(gpu, pre_layer_norm, is_narrowed):
    """Under autocast, the attention is opkiln's."""
    options = {"dropout": 0.2, "pre_layer_norm": pre_layer_norm, "hidden_size": 48}
    plain, sharded = (
        torch.nn.Sequential(*(new_layer(gpu, **options) for _ in range(2))) for _ in range(2)
    )
    for layer in (*plain, *sharded) if is_narrowed else ():
        layer.forward = torch.autocast(gpu.device.type, torch.bfloat16)(layer.forward)
    optimizer, other = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, sharded))
    config = engines.config(3) | {"zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(model=sharded, optimizer=other, config=config)
    for step, x in enumerate(gpu.on_gpu(torch.randn(3, 2, 9, 48))):
        torch.manual_seed(step)
        (expected := plain(x)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.manual_seed(step)
        engine.backward((output := engine(x)).square().mean())
        engine.step()
        torch.testing.assert_close(output, expected, rtol=1e-4, atol=1e-4)
        with deepspeed.zero.GatheredParameters([*sharded.parameters()]), torch.no_grad():
            for own, theirs in zip(plain.parameters(), sharded.parameters(), strict=True):
                torch.testing.assert_close(theirs, own, rtol=1e-4, atol=1e-4)
                own.copy_(theirs)  # A last bit could round the other way in bfloat16, and grow.
    assert not any(each.numel() for each in sharded.parameters())


@pytest.mark.parametrize(("option", "columns"), [(SAVINGS[0], None), (SAVINGS[1], INNER)])
@both_attentions
def test_an_option_saves_what_it_says(gpu, kind, option, columns):
    x = batch(gpu, 170, **kind)[0].requires_grad_()
    saved = kept_bytes(new_layer(gpu, **kind), x) - kept_bytes(
        new_layer(gpu, **{option: True}, **kind), x
    )
    assert saved >= 3 * 170 * (columns or 2 * x.size(2)) * x.itemsize


@both_attentions
def test_dropout_follows_the_layers_seed_and_not_torchs(gpu, kind):
    x, _, _ = batch(gpu, 5, **kind)

    def outputs(seed, torch_seed):
        layers = [new_layer(gpu, dropout=0.3, seed=seed, **kind) for _ in range(2)]
        torch.manual_seed(torch_seed)
        return [layer(x, None) for layer in layers + layers]

    first = outputs(11, 1)
    assert all(map(torch.equal, first, outputs(11, 2)))
    assert not any(map(torch.equal, first, outputs(12, 1)))
    assert not any(torch.equal(*pair) for pair in itertools.combinations(first, 2))
    assert all(map(torch.equal, outputs(-1, 1), outputs(-1, 1)))
    assert not any(map(torch.equal, outputs(-1, 1), outputs(-1, 2)))


def test_dropout_drops_its_share_and_only_in_training(gpu):
    layer = new_layer(gpu, hidden_dropout_ratio=0.25, seed=3)
    with torch.no_grad():
        for name in ("attn_ow", "attn_ob", "output_w"):
            getattr(layer, name).zero_()
        layer.output_b.fill_(3.0)
    x = torch.zeros(8, 64, WIDTH, device=gpu.device)
    output = layer(x, None)
    assert output.unique().tolist() == [0.0, 4.0]
    assert (output == 0).float().mean().item() == pytest.approx(0.25, abs=0.015)
    assert layer.eval()(x, None).unique().tolist() == [3.0]


@pytest.fixture
def a_stream(monkeypatch):
    """Older releases' checkpointing makes one, though their CPU accelerator has none."""
    if (accelerator := deepspeed.get_accelerator()).Stream is None:
        monkeypatch.setattr(type(accelerator), "Stream", lambda self, device: None)


@pytest.mark.usefixtures("one_rank", "a_stream")
@pytest.mark.parametrize("seed", [-1, 5])
@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize(
    "wrapper",
    [
        functools.partial(checkpoint, use_reentrant=True),
        functools.partial(checkpoint, use_reentrant=False),
        deepspeed.checkpointing.checkpoint,
    ],
    ids=["reentrant", "not reentrant", "DeepSpeed's"],
)
@both_attentions
def test_dropout_survives_checkpointing(gpu, kind, wrapper, saves, seed):
    deepspeed.init_distributed()
    x, _, grad = batch(gpu, **kind)

    def run(call, saves):
        options = dict.fromkeys(SAVINGS, saves)
        layers = [new_layer(gpu, dropout=0.3, seed=seed, **options, **kind) for _ in range(2)]
        torch.manual_seed(4)
        output = leaf = x.clone().requires_grad_()
        for layer in [*layers, layers[0]]:
            output = call(layer, output)
        output.backward(grad)
        return [output, leaf.grad, *(p.grad for layer in layers for p in layer.parameters())]

    expected = run(lambda layer, x: layer(x), saves=False)
    torch.testing.assert_close(run(wrapper, saves), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.launches_nothing
def test_bad_input_is_named(gpu):
    with pytest.raises(ValueError, match="heads must divide the hidden_size of 42, and is 4"):
        new_layer(gpu, heads=4)
    with pytest.raises(ValueError, match="attn_dropout_ratio must be less than 1"):
        new_layer(gpu, dropout=1.0)
    layer, x = new_layer(gpu, pre_layer_norm=False), torch.zeros(2, 5, WIDTH, device=gpu.device)
    with pytest.raises(ValueError, match=r"hidden_states must be \[batch, tokens, 42\]"):
        layer(x[0])
    with pytest.raises(ValueError, match="attention_mask must broadcast"):
        layer(x, x.new_zeros(2, 1, 1, 4))
    with pytest.raises(TypeError, match="hidden_states must be a tensor, not list"):
        layer([x])
    with pytest.raises(TypeError, match=r"must be torch.float32 like attn_qkvw, not torch.float16"):
        layer(x.half())
    layer.config.attn_dropout_ratio = 1.5
    with pytest.raises(ValueError, match=r"attn_dropout_ratio must be at most 1, not 1\.5"):
        layer(x)
    layer.output_b.data = layer.output_b.data[:5]
    with pytest.raises(ValueError, match=r"output_b must have the shape \(42,\)"):
        layer(x)
    layer.attn_ow.data = x.new_empty(0)
    with pytest.raises(ValueError, match=r"attn_ow must be a matrix.*ZeRO-3"):
        layer(x)
