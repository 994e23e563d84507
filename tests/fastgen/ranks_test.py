"""Tensor parallelism on two ranks, each with a mock GPU."""

import deepspeed
import pytest

from tests.fastgen import models
from tests.mock_device.session import mock_gpus
from tests.support import ranks

TWO = {"tensor_parallel": {"tp_size": 2}}


def on_rank(rank, folder):
    # NCCL can gather along a new axis, as FastGen asks, but gloo only along the first.
    gather = deepspeed.comm.all_gather_into_tensor
    deepspeed.comm.all_gather_into_tensor = lambda out, *a, **k: gather(out.flatten(0, 1), *a, **k)
    with mock_gpus("gfx1100") as machine:
        for name in ("mistral", "opt", "falcon", "mixtral"):
            exact = models.saved(name, own := folder / f"{name}{rank}", vocab_size=100)
            talk = models.Conversation(models.engine(own, options=TWO), exact)
            talk.put({0: 12, 1: 1})
            talk.put({1: 3, 0: 1})
        models.saved("llama", own := folder / f"odd{rank}")
        with pytest.raises(ValueError, match="vocab_size is 101, and must be a multiple of tp_size"):
            models.engine(own, options=TWO)
    assert "ragged_append_streamed" in {launch.kernel for launch in machine.launches}


def test_two_ranks_give_the_logits_of_transformers(tmp_path):
    ranks.run(2, on_rank, tmp_path)
