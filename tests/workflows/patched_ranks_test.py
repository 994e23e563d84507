"""A patched model, and 8-bit Adam, on two ranks under ZeRO, FSDP2 and DDP."""

import copy
import importlib

import deepspeed
import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import opkiln.optim
from tests.mock_device.session import mock_gpus
from tests.support import ranks
from tests.transformers.patch.pairs import assert_same, batch, is_computed, patched, tiny
from tests.workflows import engines

# The ranks then need not import these models, nor what ZeRO and `patch` import on first use.
tiny(), tiny("qwen3")
importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
importlib.import_module("opkiln.transformers._patch")


def on_two_ranks(work, *arguments):
    def run(rank):
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        with mock_gpus("gfx942") as machine:
            kernel = work(rank, *arguments)
        assert kernel in {launch.kernel for launch in machine.launches}

    ranks.run(2, run)


def steps(rank, model, backward, gradients, step):
    """Returns what each of three steps gave. The second also trains through the logits."""
    results = []
    for number in range(3):
        output = model(**batch(seed=2 * number + rank))
        loss = output.loss + (output.logits[:, 7].square().mean() if number == 1 else 0)
        backward(loss)
        results += [loss.detach(), torch.cat([each.flatten() for each in gradients()])]
        step()
        is_lazy = not is_computed(output.logits)
        if rank == 0:  # A collective here would hang.
            results.append(output.logits.detach() + 0)
    return results, is_lazy


def assert_alike(ours, theirs):
    assert (ours[1], theirs[1]) == (True, False)
    assert_same(ours[0], theirs[0], 1e-4)
    return "rescale_streamed"


def under_zero(rank, stage, kind, width):
    def run(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        config = engines.config(stage) | {"zero_allow_untested_optimizer": True}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

        def gradients():
            return [deepspeed.utils.safe_get_full_grad(each) for each in model.parameters()]

        return steps(rank, engine, engine.backward, gradients, engine.step)

    return assert_alike(
        run(patched(tiny(kind, hidden_size=width))), run(tiny(kind, hidden_size=width))
    )


@pytest.mark.parametrize(
    ("stage", "kind", "width"), [(2, "llama", 80), (3, "llama", 32), (3, "qwen3", 80)]
)
def test_zero(stage, kind, width):
    """The wider models take their batch as one chunk."""
    on_two_ranks(under_zero, stage, kind, width)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded(model, *parts):
    mesh = init_device_mesh("cpu", [2])
    for each in (*parts, model):
        fully_shard(each, mesh=mesh, reshard_after_forward=True)
    return model


WRAPPERS = {
    "fsdp2": lambda model: sharded(model, *model.model.layers),
    "fsdp2 with the head apart": lambda model: sharded(model, *model.model.layers, model.lm_head),
    "ddp": lambda it: torch.nn.parallel.DistributedDataParallel(it, find_unused_parameters=True),
}


def under_torch(rank, wrapper):
    def run(model):
        model = WRAPPERS[wrapper](model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def gradients():
            return [whole(each.grad) for each in model.parameters()]

        def step():
            optimizer.step()
            optimizer.zero_grad()

        return steps(rank, model, torch.Tensor.backward, gradients, step)

    width = 80 if "apart" in wrapper else 32
    ours, theirs = (tiny("qwen3", hidden_size=width) for _ in range(2))
    return assert_alike(run(patched(ours)), run(theirs))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_torchs_own_wrappers(wrapper):
    on_two_ranks(under_torch, wrapper)


def network():
    """The second weight's 129 rows do not divide between the ranks."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 129))


def train(model, backward, step, numbers):
    for number in numbers:
        inputs = torch.randn(4, 64, generator=torch.Generator().manual_seed(number))
        backward((model(inputs) - 1).square().mean())
        step()


def train_with(model, optimizer, numbers):
    train(model, torch.Tensor.backward, lambda: (optimizer.step(), optimizer.zero_grad()), numbers)


def flat(parameters):
    return torch.cat([whole(each).detach().flatten() for each in parameters])


def assert_follows_adamw(weights, clip=None):
    reference, start = network(), flat(network().parameters())
    train_with(reference, opkiln.optim.AdamW(reference.parameters(), max_grad_norm=clip), range(4))
    assert_same([weights - start], [flat(reference.parameters()) - start], 0.03)


def eight_bits_under_zero(rank, stage, folder):
    def start():
        optimizer = opkiln.optim.AdamW8bit((model := network()).parameters())
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=engines.config(stage)
        )
        return engine, optimizer

    (running, optimizer), (resumed, _), results = start(), start(), []
    train(running, running.backward, running.step, range(2))
    assert [each["state1"].dtype for each in optimizer.state.values()] == [torch.uint8]
    running.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    for engine in (running, resumed):
        train(engine, engine.backward, engine.step, range(2, 4))
        results.append(flat(map(deepspeed.utils.safe_get_full_fp32_param, engine.parameters())))
    assert torch.equal(*results)
    assert_follows_adamw(results[0])
    return "adam8bit_float32_state_uint8"


@pytest.mark.parametrize("stage", [2, 3])
def test_8_bit_adam_under_zero(stage, tmp_path):
    on_two_ranks(eight_bits_under_zero, stage, tmp_path)


def eight_bits_under_fsdp(rank, folder):
    models = [sharded(network()), sharded(network()), network()]
    optimizers = [opkiln.optim.AdamW8bit(it.parameters(), max_grad_norm=0.1) for it in models]
    train_with(models[0], optimizers[0], range(2))
    dtypes = [each["state1"].dtype for each in optimizers[0].state.values()]
    assert dtypes == [torch.uint8, *[torch.float32] * 3]
    names = "model", "optimizer"
    saved = dict(zip(names, get_state_dict(models[0], optimizers[0]), strict=True))
    checkpoint.save(saved, checkpoint_id=folder)

    def load(model, optimizer):
        state = dict(zip(names, get_state_dict(model, optimizer), strict=True))
        checkpoint.load(state, checkpoint_id=folder)
        loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(model, optimizer, **copy.deepcopy(loaded))

    load(models[1], optimizers[1])
    # Unsharded, the second weight would have 8-bit state, into which floats must not be copied.
    with pytest.raises(BaseException, match="Missing key"):
        load(models[2], optimizers[2])
    for model, optimizer in zip(models[:2], optimizers, strict=False):
        train_with(model, optimizer, range(2, 4))
    assert torch.equal(*(flat(each.parameters()) for each in models[:2]))
    assert_follows_adamw(flat(models[0].parameters()), clip=0.1)
    return "adam8bit_float32_state_uint8"


def test_8_bit_adam_under_fsdp2(tmp_path):
    on_two_ranks(eight_bits_under_fsdp, tmp_path)
