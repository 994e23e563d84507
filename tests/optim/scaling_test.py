"""A step's work on the host grows in proportion to the tensors, counted in lines of Python."""

import itertools
import random
import sys

import pytest
import torch

import opkiln.optim
from opkiln._core import overlap
from opkiln._multi_tensor import job
from opkiln.deepspeed._ops import fused_lamb


def lines_run_by(function):
    count = 0

    def trace(frame, *_):
        nonlocal count
        if not frame.f_globals.get("__name__", "").startswith("opkiln."):
            return None
        count += 1
        return trace

    overlap._first_to_collide.cache_clear()
    job._pack_step.cache_clear()  # Whether it hits depends on where torch puts a temporary.
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def assert_linear(make_step):
    """What each further tensor costs may not grow. The first step, which loads kernels, is free."""
    counts = []
    for tensors in (10, 20, 100):
        step = make_step(tensors)
        step()
        counts.append(lines_run_by(step))
    assert (counts[2] - counts[1]) / 80 <= 1.1 * (counts[1] - counts[0]) / 10 + 1


def apart(buffer):
    return [each.clone(memory_format=torch.contiguous_format) for each in buffer]


def interleaved(buffer):
    return buffer.permute(1, 2, 0).contiguous().unbind(2)


LAYOUTS = {
    "dense": (apart, apart),
    "transposed gradients": (apart, lambda buffer: buffer.mT.contiguous().mT),
    "negated gradients": (apart, torch._neg_view),
    "gaps": (lambda buffer: buffer.repeat_interleave(2, 2)[..., ::2], apart),
    "interleaved": (interleaved, interleaved),
    "one gradient for all": (interleaved, lambda buffer: [buffer[0]] * len(buffer)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_one_group", [True, False])
def test_any_layout(gpu, layout, is_one_group):
    def make_step(tensors):
        params, grads = (lay(gpu.on_gpu(torch.ones(tensors, 2, 3))) for lay in LAYOUTS[layout])
        params = list(params)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        groups = params if is_one_group else [{"params": [param]} for param in params]
        return opkiln.optim.Lamb(groups, max_grad_norm=1.0, stochastic_rounding=True).step

    assert_linear(make_step)


def test_lamb_calls_that_all_differ(gpu):
    def make_step(tensors):
        rows, empty = gpu.on_gpu(torch.ones(tensors, 4, 3)), torch.empty(0)
        calls = [
            (p, empty, m, v, g, 0.1, 0.9, 0.99, 10.0, 0.01, 1e-8, 1.0, step, 1, 1, 0.0)
            for step, (p, m, v, g) in enumerate(rows, start=1)
        ]
        return lambda: fused_lamb.together(calls)

    assert_linear(make_step)


@pytest.mark.launches_nothing
def test_the_search_for_overlap_agrees_with_comparing_every_pair(gpu):
    rng, buffer, found = random.Random(0), torch.arange(60), 0
    for _ in range(400):
        starts = rng.sample(range(50), 5)
        views = [buffer[start :: rng.choice([1, 5, 5, 7])][: rng.randint(1, 4)] for start in starts]
        written = [rng.random() < 0.5 for _ in views]
        clashes = [
            [a, b]
            for a, b in itertools.combinations(range(5), 2)
            if (written[a] or written[b]) and set(views[a].tolist()) & set(views[b].tolist())
        ]
        pair = overlap.find_overlap([*map(overlap.footprint, views)], written)
        assert sorted(pair) in clashes if clashes else pair is None
        found += bool(clashes)
    assert 100 < found < 300
