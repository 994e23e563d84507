"""An unmodified DeepSpeed trains on opkiln's op, and may compile nothing."""

import copy

import pytest
import torch
import torch.utils.cpp_extension
import transformers
from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.lamb import FusedLamb

import opkiln.deepspeed
import opkiln.optim
from examples import finetune_gpt2
from tests.support import references
from tests.support.adam import AFTER_ONE_STEP, DTYPES, assert_all, ones_with_grad
from tests.support.training import clones, everything, params_of, random_params, train

TINY = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 512, "n_positions": 64}


@pytest.fixture(autouse=True, scope="module")
def process_group():
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def served(monkeypatch):
    monkeypatch.setattr(torch.utils.cpp_extension, "load", finetune_gpt2.refuse_to_compile)
    opkiln.deepspeed.enable()


@pytest.mark.parametrize("dtype", DTYPES)
def test_fused_adam_takes_the_standard_step(gpu, dtype):
    param = ones_with_grad(5000, gpu.device, dtype)
    FusedAdam([param], lr=0.1).step()
    assert_all(param, AFTER_ONE_STEP[dtype])


@pytest.mark.parametrize(
    ("adam_w_mode", "reference"), [(False, torch.optim.Adam), (True, torch.optim.AdamW)]
)
def test_fused_adam_follows_torch(gpu, adam_w_mode, reference):
    ours = torch.randn(70, 70, device=gpu.device, requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    options = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = (
        FusedAdam([ours], adam_w_mode=adam_w_mode, **options),
        reference([theirs], **options),
    )
    for _ in range(10):
        ours.grad = theirs.grad = torch.randn_like(ours)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("theirs", "name"), [(FusedAdam, "AdamW"), (FusedLamb, "Lamb")])
def test_opkilns_optimizer_carries_on_from_deepspeeds_state_dict(gpu, theirs, name):
    saver = theirs(random_params(gpu.on_gpu), lr=0.1, weight_decay=0.1)
    train([saver], steps=10)
    loader = getattr(opkiln.optim, name)(clones(params_of(saver)), max_grad_norm=1e6)
    loader.load_state_dict(copy.deepcopy(saver.state_dict()))
    train([saver, loader], steps=2)
    assert torch.equal(everything(loader), everything(saver))
    assert loader.param_groups[0]["max_grad_norm"] == 1e6


def test_fused_lamb_steps_all_its_tensors_together_and_keeps_each_ratio(gpu, monkeypatch):
    params = random_params(gpu.on_gpu) + random_params(gpu.on_host)
    ours, exact = (
        make([{"params": each[::2]}, {"params": each[1::2], "lr": 0.2}], lr=0.1, weight_decay=0.1)
        for make, each in ((FusedLamb, params), (references.Lamb, clones(params, torch.float64)))
    )
    monkeypatch.setattr(ours.fused_lamb_cuda, "lamb", None)
    after_step = []
    ours.register_step_post_hook(lambda *_: after_step.append(everything(ours)))
    train([ours, exact], steps=3)
    torch.testing.assert_close(after_step[-1], everything(exact), rtol=1e-6, atol=1e-6)
    assert ours.get_lamb_coeffs() == pytest.approx(exact.ratios, rel=1e-5)


@pytest.mark.parametrize(
    "size", [pytest.param(TINY, id="tiny"), pytest.param({}, id="124M", marks=pytest.mark.real_gpu)]
)
def test_gpt2_under_zero_2_follows_torch(gpu, size):
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **size)
    model = transformers.GPT2LMHeadModel(config).to(gpu.device).eval()
    batches = [torch.randint(config.vocab_size, (4, 64), device=gpu.device)] * 10
    expected = finetune_gpt2.train_with_torch(copy.deepcopy(model), batches)
    losses = finetune_gpt2.train_with_deepspeed(model, batches)
    assert losses == pytest.approx(expected, abs=finetune_gpt2.TOLERANCE)
    assert losses[-1] < losses[0] - 100 * finetune_gpt2.TOLERANCE
