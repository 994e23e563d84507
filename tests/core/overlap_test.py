"""Overlap is refused exactly when two random views have an element in common."""

import random

import pytest
import torch

from opkiln.deepspeed._ops.fused_adam import multi_tensor_adam
from tests.mock_device.session import mock_gpus


def random_view(rng, buffer, shape):
    if rng.random() < 0.5:
        start = rng.randrange(buffer.numel() - 6)
        return buffer.view(-1)[start : start + 6].view(shape)
    matrix = buffer.T if rng.random() < 0.5 else buffer
    view = matrix[rng.randrange(8) :: rng.randint(1, 3), rng.randrange(8) :: rng.randint(1, 3)]
    return view[: shape[0], : shape[1]]


@pytest.mark.parametrize("seed", range(4))
def test_overlap_agrees_with_the_sets_of_elements(seed):
    rng, outcomes = random.Random(seed), set()
    with mock_gpus("gfx1100"):
        for _ in range(200):
            buffer = torch.arange(256.0).view(16, 16)
            lists = [[random_view(rng, buffer, (2, 3)) for _ in range(2)] for _ in range(4)]
            read, *others = ([x for t in column for x in t.flatten().tolist()] for column in lists)
            written = [x for column in others for x in column]
            collides = len(set(written)) < len(written) or bool(set(written) & set(read))
            try:
                multi_tensor_adam(0, None, lists, 0.1, 0.9, 0.999, 1e-8, 1, 1, 1, 0.0)
                refused = False
            except ValueError as error:
                refused = "share memory" in str(error)
            assert refused == collides
            outcomes.add(refused)
    assert outcomes == {False, True}
