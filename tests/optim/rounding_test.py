"""Stochastic rounding is unbiased, and its bits depend on seed, step, parameter and index alone."""

import math

import pytest
import torch

import opkiln.optim
from tests.support import references
from tests.support.training import clones, everything, give_gradients, random_params

SIZE = 2**16
ULP = 2.0**-8  # This is the spacing of bfloat16 just below 1.


def ones(put, count=1, size=SIZE):
    params = [put(torch.ones(size, dtype=torch.bfloat16)) for _ in range(count)]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def coin_flips(groups, **options):
    """Each step takes half a unit off 1, and so leaves 1 or the number below it."""
    optimizer = opkiln.optim.Lion(groups, lr=ULP / 2, stochastic_rounding=True, **options)
    while True:
        optimizer.step()
        params = [p for group in optimizer.param_groups for p in group["params"]]
        yield [(param < 1).cpu() for param in params]
        for param in params:
            param.fill_(1)


def assert_independent(a, b):
    assert abs((a == b).double().mean() - 0.5) < 5 * 0.5 / math.sqrt(a.numel())


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0.0, 1 / 1024, 0.1, 0.5, 0.9])
def test_the_chance_of_each_neighbour_is_its_nearness(put, share, sign):
    (param,) = ones(put)
    param.mul_(sign).grad.mul_(sign)
    opkiln.optim.Lion([param], lr=share * ULP, stochastic_rounding=True).step()
    moved = (1 - sign * param.double()) / ULP
    assert set(moved.unique().tolist()) <= {0, 1}
    assert abs(moved.mean() - share) <= 5 * math.sqrt(share * (1 - share) / SIZE)


@pytest.mark.parametrize("name", references.BY_NAME)
def test_updates_too_small_for_bfloat16_add_up(put, name):
    make = getattr(opkiln.optim, name)
    options = {"lr": 2e-3 if name == "Adagrad" else 5e-4, "weight_decay": 0}
    nearest = make(ones(put, size=4096), **options | {"lr": 5e-4})
    stochastic = make(ones(put, size=4096), stochastic_rounding=True, **options)
    exact = references.BY_NAME[name]([torch.ones(1, dtype=torch.float64)], **options)
    exact.param_groups[0]["params"][0].grad = torch.ones(1, dtype=torch.float64)
    for _ in range(100):
        for optimizer in (nearest, stochastic, exact):
            optimizer.step()
    assert (everything(nearest) == 1).all()
    moved = 1 - everything(exact).item()
    assert moved > 2 * ULP
    assert 1 - everything(stochastic).mean() == pytest.approx(moved, rel=0.05)


def test_bfloat16_state_keeps_decaying(put):
    """A beta2 of 0.999 takes off less than half a unit, which rounding to nearest puts back."""
    means = []
    for stochastic in (False, True):
        param = put(torch.ones(4096))
        param.grad = torch.full_like(param, 1000**0.5)
        optimizer = opkiln.optim.Adam(
            [param], state_dtype=torch.bfloat16, stochastic_rounding=stochastic
        )
        for _ in range(101):
            optimizer.step()
            param.grad.zero_()
        means.append(everything(optimizer, "exp_avg_sq").mean().item())
    assert means == pytest.approx([1.0, 0.999**100], abs=2e-3)


@pytest.mark.parametrize("name", references.BY_NAME)
@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(torch.bfloat16, None), (torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)],
    ids=str,
)
def test_every_result_is_a_neighbour_of_the_nearest(put, name, dtype, state_dtype):
    params = random_params(put, dtype)
    pair = [
        getattr(opkiln.optim, name)(clones(params), state_dtype=state_dtype, stochastic_rounding=on)
        for on in (False, True)
    ]
    give_gradients(pair)
    for optimizer in pair:
        optimizer.step()
    state_key = "sum" if name == "Adagrad" else "exp_avg"
    for key, stored in ((None, dtype), (state_key, state_dtype or dtype)):
        nearest, stochastic = (everything(each, key) for each in pair)
        torch.testing.assert_close(stochastic, nearest, rtol=2**-7, atol=1e-4)
        if name != "Lamb" or key:  # LAMB's parameter follows its rounded moments.
            assert torch.equal(stochastic, nearest) == (stored == torch.float32)


def test_seeds_steps_parameters_groups_and_neighbours_draw_apart(put):
    a, b, c = ones(put, 3)
    steps = coin_flips([{"params": [a, b]}, {"params": [c]}])
    first, second = next(steps), next(steps)
    others = [*first[1:], *second, first[0].roll(1), first[0].roll(2048)]
    others += [next(coin_flips(ones(put), seed=seed))[0] for seed in (1, 2**32, 2**64 - 1)]
    for other in others:
        assert_independent(first[0], other)


def test_one_element_is_unbiased_over_the_steps(put):
    steps = coin_flips(ones(put, size=64))
    flips = torch.stack([next(steps)[0] for _ in range(400)])
    assert (flips.double().mean(0) - 0.5).abs().max() < 5 * 0.5 / math.sqrt(400)
    assert_independent(flips[1:], flips[:-1])


def test_the_bits_do_not_depend_on_device_address_torchs_seed_or_other_gradients(gpu):
    expected = next(coin_flips(ones(gpu.on_gpu, 3)))[2]
    torch.manual_seed(1234)
    for put in (gpu.on_gpu, gpu.on_host):
        params = ones(put, 3)
        params[0].grad = None
        assert torch.equal(next(coin_flips(params))[2], expected)
        for view in (slice(1, SIZE + 1), slice(None, None, 2)):
            params[2] = put(torch.ones(2 * SIZE, dtype=torch.bfloat16))[view]
            params[2].grad = torch.ones_like(params[2])
            assert torch.equal(next(coin_flips(params))[2], expected)


def test_special_values_stay_what_they_are(put):
    values = torch.tensor([math.inf, -math.inf, math.nan, 0.0, 3.3895e38]).bfloat16().repeat(1000)
    param = put(values)
    param.grad = torch.zeros_like(param)
    opkiln.optim.Lion([param], stochastic_rounding=True).step()
    torch.testing.assert_close(param.cpu(), values, rtol=0, atol=0, equal_nan=True)
