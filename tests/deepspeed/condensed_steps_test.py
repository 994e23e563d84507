"""`FusedAdam` and `FusedLion` over many parameters, against DeepSpeed's own loop over them."""

import inspect
import random

import deepspeed
import pytest
import torch
from deepspeed.ops import adam, lion

import opkiln.deepspeed

DTYPES = torch.float32, torch.bfloat16, torch.float16
SIZES = 90, 3, 0, 64  # Of the groups.


@pytest.fixture(params=["FusedAdam", "FusedLion"])
def kind(request):
    opkiln.deepspeed.enable()
    return getattr(adam if request.param == "FusedAdam" else lion, request.param)


def make(gpu, kind, dtypes=DTYPES):
    torch.manual_seed(0)
    choose = random.Random(0).choice
    groups = [
        {
            "params": [
                torch.nn.Parameter(gpu.on_gpu(torch.randn(5).to(choose(dtypes))))
                for _ in range(size)
            ],
            "lr": 0.1 / (1 + number),
        }
        for number, size in enumerate(SIZES)
    ]
    optimizer = kind(groups, weight_decay=0.1)
    return optimizer, [param for group in groups for param in group["params"]]


def give_gradients(gpu, params, seed, share=1.0):
    torch.manual_seed(seed)
    for param in params:
        grad = gpu.on_gpu(torch.randn(5).to(param.dtype))
        param.grad = grad if torch.rand(()) < share else None


def deepspeeds_step(optimizer):
    inspect.unwrap(type(optimizer).step)(optimizer)


def test_the_results_the_counts_and_the_versions_are_those_of_deepspeeds_loop(gpu, kind):
    (ours, params), (theirs, expected) = make(gpu, kind), make(gpu, kind)
    # Some parameters first have a gradient late, and the last one with a gradient keeps changing.
    for seed, share in enumerate([0.5, 0.5, 1.0, 1.0, 0.5, 0.0, 0.1, 0.5, 1.0]):
        give_gradients(gpu, params, seed, share)
        give_gradients(gpu, expected, seed, share)
        ours.step()
        deepspeeds_step(theirs)
        torch.testing.assert_close(params, expected, rtol=0, atol=0)
        saved, wanted = ours.state_dict(), theirs.state_dict()
        torch.testing.assert_close(saved["state"], wanted["state"], rtol=0, atol=0)
        assert saved["param_groups"] == wanted["param_groups"]
        assert [each._version for each in params] == [each._version for each in expected]


def lookups_in_second_step(gpu, kind):
    """Only DeepSpeed's loop indexes the state."""
    optimizer, params = make(gpu, kind)
    give_gradients(gpu, params, 0)
    optimizer.step()
    looked_up = []

    class Counting(dict):
        def __getitem__(self, param):
            looked_up.append(param)
            return super().__getitem__(param)

    optimizer.state = Counting(optimizer.state)
    optimizer.step()
    return len(looked_up)


def test_deepspeeds_loop_sees_one_parameter_of_each_dtype_in_a_large_group(gpu, kind):
    assert lookups_in_second_step(gpu, kind) == len(DTYPES) + SIZES[1] + len(DTYPES)


def test_a_later_release_keeps_its_whole_loop(gpu, kind, monkeypatch):
    monkeypatch.setattr(deepspeed, "__version__", "9.0.0")
    assert lookups_in_second_step(gpu, kind) == sum(SIZES)


def test_the_closure_and_the_hooks_run_once_and_in_order(gpu, kind):
    (ours, params), (theirs, expected) = make(gpu, kind), make(gpu, kind)
    events = []
    ours.register_step_pre_hook(lambda optimizer, *_: events.append(optimizer))
    ours.register_step_post_hook(lambda optimizer, *_: events.append(optimizer))
    for seed in range(2):

        def closure(seed=seed):
            give_gradients(gpu, params, seed)
            events.append("closure")
            return seed

        assert ours.step(closure=closure) == seed
        give_gradients(gpu, expected, seed)
        deepspeeds_step(theirs)
    assert events == [ours, "closure", ours] * 2
    torch.testing.assert_close(params, expected, rtol=0, atol=0)


def test_deepspeed_still_refuses_what_it_did(gpu, kind):
    optimizer, params = make(gpu, kind, [torch.float32])
    give_gradients(gpu, params, 0)
    optimizer.step()
    before = [param.clone() for param in params]
    with pytest.raises(RuntimeError, match="has been updated"):
        optimizer.step(scale=2.0)
    params[7].grad = params[7].grad.to_sparse()
    with pytest.raises(RuntimeError, match="does not support sparse"):
        optimizer.step()
    torch.testing.assert_close(params, before, rtol=0, atol=0)
