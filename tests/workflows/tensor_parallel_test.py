"""Kernel injection on two ranks, each with a mock GPU."""

from tests.support import processes
from tests.workflows.scripts import tensor_parallel


def test_two_ranks_give_the_models_logits_and_text():
    assert processes.ranks(2, tensor_parallel.__file__) == [0, 0]
