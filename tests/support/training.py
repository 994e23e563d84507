"""Steps several optimizers side by side."""

import io

import torch

SHAPES = [(), (5,), (0, 3), (67, 129), (2048,), (3, 8, 5, 5)]


def random_params(put, dtype=torch.float32, shapes=SHAPES):
    """`put` takes a tensor to where the test wants it."""
    return [put(torch.randn(shape).to(dtype)).requires_grad_() for shape in shapes]


def clones(params, dtype=None):
    return [param.detach().to(dtype or param.dtype, copy=True).requires_grad_() for param in params]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(optimizers, scale=1.0):
    """Gives all the same ones, which the first one's dtype holds exactly."""
    for params in zip(*map(params_of, optimizers), strict=True):
        grad = (torch.randn(params[0].shape) * scale).to(params[0].dtype)
        for param in params:
            param.grad = torch.empty_like(param).copy_(grad)


def train(optimizers, steps):
    for _ in range(steps):
        give_gradients(optimizers)
        for optimizer in optimizers:
            optimizer.step()


def everything(optimizer, key=None):
    """Returns all the parameters, or all the state under `key`, as one float64 vector."""
    tensors = [optimizer.state[p][key] if key else p.detach() for p in params_of(optimizer)]
    return torch.cat([tensor.flatten().double().cpu() for tensor in tensors])


def keys_of(optimizer):
    """Returns what `everything` takes."""
    return [None, *optimizer.state[params_of(optimizer)[0]]]


def assert_same_bits(optimizer, other):
    assert set(keys_of(optimizer)) == set(keys_of(other))
    for key in keys_of(optimizer):
        assert torch.equal(everything(optimizer, key), everything(other, key)), key


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
