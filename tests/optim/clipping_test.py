"""`max_grad_norm` is torch's clip_grad_norm_, without the write or the wait."""

import math

import pytest
import torch

import opkiln.optim
from tests.support import references
from tests.support.adam import DTYPES, assert_all
from tests.support.training import clones, everything, give_gradients, params_of, random_params


def clipped_gradients(params, limit, **attributes):
    """With both betas zero, Lion's momentum is the gradient that it was given."""
    groups = [{"params": params[::2]}, {"params": params[1::2]}]
    optimizer = opkiln.optim.Lion(groups, betas=(0.0, 0.0), max_grad_norm=limit)
    vars(optimizer).update(attributes)
    for group in optimizer.param_groups:
        group["state_dtype"] = torch.float32
    optimizer.step()
    return [optimizer.state[param]["exp_avg"].double().cpu() for param in params]


def check_clipping(params, limit):
    for param in params:
        param.grad = torch.randn_like(param) if param.grad is None else param.grad
    grads = [param.grad.double().cpu() for param in params]
    norm = torch.cat([grad.flatten() for grad in grads]).norm()
    expected = [grad * min(1, limit / (norm + 1e-6)) for grad in grads]
    torch.testing.assert_close(clipped_gradients(params, limit), expected, rtol=5e-7, atol=0)
    torch.testing.assert_close([p.grad.double().cpu() for p in params], grads, rtol=0, atol=0)


@pytest.mark.parametrize("name", references.BY_NAME)
def test_training_follows_torchs_clipping(put, name):
    params = random_params(put)
    ours = getattr(opkiln.optim, name)(params, lr=0.05, max_grad_norm=50.0)
    exact = references.BY_NAME[name](clones(params, torch.float64), lr=0.05)
    for scale in (10.0, 0.1, 1.0):  # The second is within the limit.
        give_gradients([ours, exact], scale)
        torch.nn.utils.clip_grad_norm_(params_of(exact), 50.0)
        ours.step()
        exact.step()
    torch.testing.assert_close(everything(ours), everything(exact), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("limit", [1.0, math.inf])
def test_the_norm_spans_groups_dtypes_and_layouts(put, limit):
    shapes = [(8191,), (8192,), (8200,), (0,), (3, 20_001)]
    params = [param for dtype in DTYPES for param in random_params(put, dtype, shapes)]
    params.append(put(torch.randn(30_001))[1:])
    params.append(put(torch.randn(40, 30)))
    params[-1].grad = put(torch.randn(30, 40)).T
    check_clipping(params, limit)


def test_the_norm_spans_many_launches(put):
    check_clipping(random_params(put, shapes=[(1 + index % 9,) for index in range(300)]), 1.0)


def test_the_norm_spans_the_gpu_and_the_host(gpu):
    check_clipping(random_params(gpu.on_host) + random_params(gpu.on_gpu), 1.0)


def test_a_huge_loss_scale_does_not_overflow_the_norm(put):
    params = [put(torch.ones(2)) for _ in range(2)]
    for param in params:
        param.grad = torch.full_like(param, 2.0**100)
    for clipped in clipped_gradients(params, 1.0, grad_scale=put(torch.tensor(2.0**100))):
        assert_all(clipped, 0.5)


def test_a_nan_reaches_every_parameter_as_in_torch(put):
    params = [put(torch.ones(2)) for _ in range(2)]
    params[0].grad, params[1].grad = put(torch.tensor([math.nan, 1.0])), put(torch.ones(2))
    assert torch.cat(clipped_gradients(params, 1.0)).isnan().all()


def test_zero_turns_it_off(put):
    params = [put(torch.ones(2)) for _ in range(2)]
    params[0].grad, params[1].grad = put(torch.ones(2)), put(torch.ones(2))
    assert_all(torch.cat(clipped_gradients(params, 0.0)), 1.0)


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", ["AdamW", "Lamb"])
def test_the_host_does_not_wait(gpu, name):
    optimizer = getattr(opkiln.optim, name)(random_params(gpu.on_gpu), max_grad_norm=1.0)
    give_gradients([optimizer])
    optimizer.step()
    with gpu.busy():
        optimizer.step()
        assert not torch.cuda.current_stream().query()
