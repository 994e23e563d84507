"""Tensors whose memory is not simply their values, in each role that a step has for one."""

import pytest
import torch

import opkiln.optim
from tests.support import references
from tests.support.adam import assert_all
from tests.support.training import (
    assert_same_bits,
    clones,
    everything,
    give_gradients,
    params_of,
    random_params,
    train,
)

NAMES = list(references.BY_NAME)
SHAPES = [(), (4,), (0, 3), (5, 7)]

pytestmark = pytest.mark.usefixtures("reader")


def negated(tensor):
    """Returns the same values, over memory that holds their negatives."""
    return torch._neg_view(-tensor.detach())


def twins(name, params, **options):
    kind = getattr(opkiln.optim, name)
    return kind(params, lr=0.05, **options), kind(clones(params), lr=0.05, **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("role", ["param", "grad", "moments", "step"])
def test_a_lazily_negated_tensor_counts_as_its_values(put, name, role):
    params = random_params(put, shapes=SHAPES)
    params = [*map(negated, params)] if role == "param" else params
    ours, plain = twins(name, params, weight_decay=0.1, max_grad_norm=1.0)
    train([ours, plain], steps=1)
    give_gradients([ours, plain])
    for param, state in ours.state.items():
        if role == "grad":
            param.grad = negated(param.grad)
        for key in state:
            if role == ("step" if key == "step" else "moments"):
                state[key] = negated(state[key])
    ours.step()
    plain.step()
    assert_same_bits(ours, plain)


def test_lazily_negated_numbers(put):
    ours, plain = twins("AdamW", random_params(put, shapes=SHAPES), eps=1.0)
    for optimizer, form in ((ours, negated), (plain, torch.clone)):
        optimizer.param_groups[0]["lr"] = form(put(torch.tensor(0.25)))
        optimizer.grad_scale = form(put(torch.tensor(4.0).half()))
    train([ours, plain], steps=2)
    assert_same_bits(ours, plain)


def test_lazily_negated_state_loads_as_its_values_in_another_dtype(put):
    saver = opkiln.optim.Lion(random_params(put, torch.float16, SHAPES))
    train([saver], steps=1)
    for state in saver.state.values():
        state["exp_avg"] = negated(state["exp_avg"])
    loader = opkiln.optim.Lion(clones(params_of(saver), torch.float32))
    loader.load_state_dict(saver.state_dict())
    assert torch.equal(everything(loader, "exp_avg"), everything(saver, "exp_avg"))


def test_a_gradient_that_is_only_flagged_as_zero(put):
    ours, plain = twins("AdamW", random_params(put, shapes=SHAPES))
    train([ours, plain], steps=1)
    for param, twin in zip(params_of(ours), params_of(plain), strict=True):
        param.grad = torch._efficientzerotensor(param.shape, device=param.device)
        twin.grad.zero_()
    ours.step()
    plain.step()
    assert_same_bits(ours, plain)


def test_a_strided_parameter_from_inference_mode(put):
    with torch.inference_mode():
        buffer = put(torch.ones(8))
        param = buffer[::2]
        param.grad = torch.ones_like(param)
    opkiln.optim.Lion([param], lr=0.25).step()
    assert buffer.tolist() == [0.75, 1.0] * 4


def test_a_copy_on_write_leaves_its_source_alone(gpu):
    source = gpu.on_gpu(torch.ones(40))
    param = source._lazy_clone()
    param.grad = source._lazy_clone()
    opkiln.optim.Lion([param], lr=0.25).step()
    assert_all(param, 0.75)
    assert_all(source, 1.0)


@pytest.mark.launches_nothing
def test_a_zero_tensor_cannot_be_written(gpu):
    param = torch._efficientzerotensor(3, device=gpu.device)
    param.grad = gpu.on_gpu(torch.ones(3))
    with pytest.raises(ValueError, match=r"\[0\] is one of torch's zero tensors"):
        opkiln.optim.Lion([param]).step()


@pytest.mark.launches_nothing
def test_a_gradient_from_inside_a_transform_is_refused(gpu):
    (param,) = random_params(gpu.on_gpu, shapes=[(3,)])
    optimizer = opkiln.optim.Lion([param])
    before, leaked = everything(optimizer), []
    torch.vmap(lambda row: leaked.append(row) or row)(gpu.on_gpu(torch.ones(2, 3)))
    param.grad = leaked[0]
    with pytest.raises(TypeError, match="must be a plain tensor"):
        optimizer.step()
    assert torch.equal(everything(optimizer), before)
