"""A small folding model trains and predicts on the two kernels that OpenFold calls."""

import copy
import functools

import pytest
import torch

from opkiln.deepspeed._ops import evoformer_attn
from tests.support import attention
from tests.support.tensors import assert_accurate, assert_launched

HEADS, HEAD_SIZE, WIDTH = 2, 8, 16


class InPlaceAttention(torch.autograd.Function):
    """One tensor holds the scores, then the weights, and then the scores' gradient."""

    @staticmethod
    def forward(ctx, extension, query, key, value, bias):
        scores = (query @ key.mT).add_(bias)
        ctx.extension, ctx.sizes = extension, (scores[..., 0].numel(), key.size(-2))
        extension.forward_(scores, *ctx.sizes)
        ctx.save_for_backward(query, key, value, scores)
        return scores @ value

    @staticmethod
    def backward(ctx, grad):
        query, key, value, shared = ctx.saved_tensors
        value_grad = shared.mT @ grad
        ctx.extension.backward_(shared, grad, value, *ctx.sizes, HEAD_SIZE)
        return None, shared @ key, shared.mT @ query, value_grad, shared


def in_place(extension, query, key, value, mask_bias, pair_bias):
    heads = (each.transpose(-2, -3) for each in (query * HEAD_SIZE**-0.5, key, value))
    return InPlaceAttention.apply(extension, *heads, mask_bias + pair_bias).transpose(-2, -3)


def evoformer(query, key, value, *biases):
    return evoformer_attn.front_end(query, key, value, biases)


def in_chunks(attend, size, *tensors):
    """Attends to a few rows of the flattened batch at a time. Each has its own pair bias."""
    leading = tensors[0].shape[:2]
    flat = [each.expand(*leading, *each.shape[2:]).flatten(0, 1)[None] for each in tensors]
    chunks = zip(*(each.split(size, 1) for each in flat), strict=True)
    return torch.cat([attend(*chunk) for chunk in chunks], 1).view(tensors[0].shape)


class Model(torch.nn.Module):
    """Attends along an alignment's rows, and then from its first sequence to a few residues."""

    def __init__(self):
        super().__init__()
        self.of_rows, self.of_first = (torch.nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.pair = torch.nn.Linear(4, HEADS, bias=False)
        self.position = torch.nn.Linear(WIDTH, 3)

    def forward(self, alignment, pairs, mask, along_rows, to_residues, chunk_size=None):
        def heads(layer, x):
            return layer(x).unflatten(-1, (3, HEADS, HEAD_SIZE)).unbind(-3)

        biases = 1e9 * (mask[:, :, None, None] - 1), self.pair(pairs).movedim(-1, 1)[:, None]
        if chunk_size:
            along_rows = functools.partial(in_chunks, along_rows, chunk_size)
        rows = alignment + along_rows(*heads(self.of_rows, alignment), *biases).flatten(-2)
        query, key, value = heads(self.of_first, rows[:, :1])
        few = key[:, :, :5], value[:, :, :5], *(each[:, :1, ..., :5] for each in biases)
        return self.position(rows[:, :1] + to_residues(query, *few).flatten(-2))[:, 0]


PLAIN = attention.plain_evoformer, attention.plain_evoformer


def random_batch():
    mask = (torch.rand(2, 3, 12) < 0.8).float()
    mask[..., 0] = 1
    return torch.randn(2, 3, 12, WIDTH), torch.randn(2, 12, 12, 4), mask


def results(model, batch, *options):
    """Returns the prediction, and the gradients of all the parameters as one vector."""
    positions = model(*batch, *options)
    grads = torch.autograd.grad(positions.square().mean(), list(model.parameters()))
    return positions.detach(), torch.cat([each.flatten() for each in grads])


@pytest.mark.parametrize("chunk_size", [None, 4])  # The first chunk has rows of both proteins.
def test_predictions_and_gradients_are_the_plain_formulas(extension, gpu, chunk_size):
    model, batch = Model().bfloat16(), [each.bfloat16() for each in random_batch()]
    exact = results(copy.deepcopy(model).double(), [each.double() for each in batch], *PLAIN)
    torchs = results(model, batch, *PLAIN)

    model, batch = model.to(gpu.device), [*map(gpu.on_gpu, batch)]
    options = evoformer, functools.partial(in_place, extension), chunk_size
    ours = results(model, batch, *options)
    for triple in zip(ours, exact, torchs, strict=True):
        assert_accurate(*triple)
    with torch.inference_mode():
        assert torch.equal(model(*batch, *options), ours[0])
    assert_launched(gpu, "softmax_backward_streamed", "attention_arrange")


def test_it_trains_as_with_the_plain_formula(extension, gpu):
    start, batch = Model().to(gpu.device), [*map(gpu.on_gpu, random_batch())]

    def losses(*attends):
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        for _ in range(4):
            loss = (model(*batch, *attends) - batch[0][:, 0, :, :3]).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    ours = list(losses(*[functools.partial(in_place, extension)] * 2))
    assert ours == pytest.approx(list(losses(*PLAIN)), rel=1e-5)
    assert ours[-1] < ours[0] / 2


def test_a_second_backward_pass_is_refused_as_the_first_overwrote_the_weights(extension, gpu):
    x = gpu.on_gpu(torch.randn(4, HEAD_SIZE)).requires_grad_()
    loss = InPlaceAttention.apply(extension, x, x, x, 0.0 * x[:, :4]).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
