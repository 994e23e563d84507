"""opkiln.optim.Adam and AdamW keep to torch's results, and to its ways with state."""

import copy

import pytest
import torch

import opkiln.optim
from tests.support.adam import AFTER_ONE_STEP, DTYPES, assert_all, ones_with_grad
from tests.support.training import clones, everything, keys_of, random_params, train

NAMES = ["Adam", "AdamW"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.05, "weight_decay": 0.1, "betas": (0.8, 0.95), "eps": 1e-3},
        {"lr": 0.05, "amsgrad": True, "betas": (0.9, 0.5)},
        {"lr": 0.05, "maximize": True, "weight_decay": 0.1},
    ],
    ids=str,
)
def test_error_is_within_twice_that_of_torchs_fused_step(put, name, dtype, options):
    params = random_params(put, dtype)
    ours = getattr(opkiln.optim, name)(params, **options)
    theirs = getattr(torch.optim, name)(clones(params), fused=True, **options)
    exact = getattr(torch.optim, name)(clones(params, torch.float64), **options)
    train([ours, theirs, exact], steps=20)
    for key in keys_of(exact):
        errors = [
            (everything(each, key) - everything(exact, key)).norm() for each in (ours, theirs)
        ]
        assert errors[0] <= 2 * errors[1], key


def test_each_parameter_counts_its_own_steps(gpu):
    a, b = ones_with_grad(3, gpu.device), ones_with_grad(3, gpu.device)
    optimizer = opkiln.optim.Adam([b, a], lr=0.1)
    for grad in (None, None, torch.ones_like(b)):
        b.grad = grad
        optimizer.step()
    assert_all(a, 0.7)
    assert_all(b, 0.9)
    assert [optimizer.state[param]["step"].item() for param in (a, b)] == [3, 1]


def test_a_group_of_mixed_dtypes_takes_one_step(gpu):
    params = [ones_with_grad(3, gpu.device, dtype) for dtype in DTYPES * 2]
    optimizer = opkiln.optim.Adam(params, lr=0.1)
    optimizer.step()
    for param in params:
        assert_all(param, AFTER_ONE_STEP[param.dtype])
        assert optimizer.state[param]["step"].item() == 1


def test_more_parameters_than_one_launch_holds(gpu):
    params = [ones_with_grad(1 + index % 5, gpu.device) for index in range(1100)]
    optimizer = opkiln.optim.Adam(params, lr=0.1)
    optimizer.step()
    optimizer.step()
    assert_all(torch.cat(params), 0.8)
    assert_all(everything(optimizer, "step"), 2)


def test_groups_schedulers_and_closures(gpu):
    a, b, frozen = (ones_with_grad(3, gpu.device) for _ in range(3))
    optimizer = opkiln.optim.Adam([{"params": [a]}, {"params": []}], lr=0.1)
    optimizer.add_param_group({"params": [frozen, b], "lr": 0.2})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)

    def closure():
        optimizer.zero_grad()
        loss = a.sum() + b.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 6
    scheduler.step()
    optimizer.step(closure)
    for param, value in ((a, 0.85), (b, 0.7), (frozen, 1.0)):
        assert_all(param, value)
    assert frozen not in optimizer.state


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("on_host", [False, True])
def test_the_rate_may_be_a_tensor(gpu, on_host, dtype):
    param, lr = ones_with_grad(3, gpu.device), torch.tensor(0.1, dtype=dtype, device=gpu.device)
    lr = gpu.on_host(lr) if on_host else lr
    optimizer = opkiln.optim.Adam([param], lr=lr)
    optimizer.step()
    lr.fill_(0.3)
    optimizer.step()
    assert_all(param, 0.6)


def test_grad_scaler_unscales_and_skips(gpu):
    param = ones_with_grad(3, gpu.device)
    optimizer = opkiln.optim.Adam([param], lr=0.1)
    scaler = torch.amp.GradScaler(gpu.device.type, init_scale=1024.0)
    for slope in (1.0, float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_all(param, 0.8)
    assert_all(optimizer.state[param]["exp_avg"], 0.19)
    assert optimizer.state[param]["step"].item() == 2


def test_a_state_dict_holds_the_live_tensors(gpu):
    """torch.distributed.checkpoint loads by filling them in place."""
    param = ones_with_grad(3, gpu.device)
    optimizer = opkiln.optim.Adam([param])
    entries = optimizer.state[param]
    optimizer.step()
    optimizer.state_dict()["state"][0]["step"].fill_(50)
    optimizer.step()
    assert entries["step"].item() == 51


@pytest.mark.parametrize("kind", ["number", "host", "integer"])
def test_a_step_count_from_elsewhere_is_adopted(gpu, kind):
    param = ones_with_grad(3, gpu.device)
    optimizer = opkiln.optim.Adam([param], lr=0.1)
    optimizer.step()
    count = optimizer.state[param]["step"]
    foreign = {"number": 1, "host": gpu.on_host(count), "integer": count.long()}
    optimizer.state[param]["step"] = foreign[kind]
    optimizer.step()
    assert_all(param, 0.8)


def test_swapped_storage_is_followed(gpu):
    param = ones_with_grad(5000, gpu.device)
    optimizer = opkiln.optim.Adam([param], lr=0.1)
    optimizer.step()
    state = optimizer.state[param]
    old = [param.data, state["exp_avg"].data, state["exp_avg_sq"], param.grad]
    before = [tensor.clone() for tensor in old]
    param.data = param.data.clone()
    state["exp_avg"].set_(state["exp_avg"].clone())
    state["exp_avg_sq"] = state["exp_avg_sq"].clone()
    param.grad = param.grad.clone()
    old[3].fill_(-1)
    optimizer.step()
    assert_all(param, 0.8)
    assert all(map(torch.equal, old[:3], before[:3]))


def test_state_on_the_host_stops_every_group(gpu):
    a, skipped, b = (ones_with_grad(3, gpu.device) for _ in range(3))
    skipped.grad = None
    optimizer = opkiln.optim.Adam([{"params": [a]}, {"params": [skipped, b]}], lr=0.1)
    optimizer.step()
    optimizer.state[b]["exp_avg"] = gpu.on_host(optimizer.state[b]["exp_avg"])
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(ValueError, match=r"exp_avg of param_groups\[1\]\['params'\]\[1\].*host"):
        optimizer.step()
    assert_all(torch.cat([a, b]), 0.9)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda gpu, good: torch.ones(3, device="meta"), ValueError, "is on meta"),
        (lambda gpu, good: good.detach().double(), TypeError, "not torch.float64"),
        (lambda gpu, good: good.detach().cfloat(), TypeError, "not torch.complex64"),
        (lambda gpu, good: good.detach()[1:], ValueError, "share memory"),
    ],
)
def test_a_refused_first_step_leaves_no_state(gpu, make, error, message):
    good = ones_with_grad(3, gpu.device)
    bad = make(gpu, good)
    bad.grad = torch.ones_like(bad)
    optimizer = opkiln.optim.AdamW([good, bad])
    with pytest.raises(error, match=message):
        optimizer.step()
    assert not optimizer.state
    assert_all(good, 1)


def test_state_from_other_options_is_refused(gpu):
    optimizer = opkiln.optim.Adam([ones_with_grad(3, gpu.device)])
    optimizer.step()
    optimizer.param_groups[0]["amsgrad"] = True
    with pytest.raises(ValueError, match="lacks max_exp_avg_sq"):
        optimizer.step()
