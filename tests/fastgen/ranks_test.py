"""Tensor parallelism on two ranks, each with a mock GPU."""

import deepspeed
import pytest
import torch

from tests.fastgen import models
from tests.mock_device.session import mock_gpus
from tests.support import ranks

TWO = {"tensor_parallel": {"tp_size": 2}}


def on_rank(rank, exacts, odd):
    # NCCL can gather along a new axis, as FastGen asks, but gloo only along the first.
    gather = deepspeed.comm.all_gather_into_tensor
    deepspeed.comm.all_gather_into_tensor = lambda out, *a, **k: gather(out.flatten(0, 1), *a, **k)
    with mock_gpus("gfx1100") as machine:
        for folder, exact in exacts.items():
            talk = models.Conversation(models.engine(folder, options=TWO), exact)
            talk.put({0: 12, 1: 1})
            talk.put({1: 3, 0: 1})
        with pytest.raises(
            ValueError, match="vocab_size is 101, and must be a multiple of tp_size"
        ):
            models.engine(odd, options=TWO)
    assert "ragged_append_streamed" in {launch.kernel for launch in machine.launches}


def test_two_ranks_give_the_logits_of_transformers(tmp_path):
    torch.set_num_threads(1)  # Its threads would hang in a forked child.
    folders = [tmp_path / name for name in ("mistral", "opt", "falcon", "mixtral")]
    exacts = {each: models.saved(each.name, each, vocab_size=100) for each in folders}
    models.saved("llama", tmp_path / "odd")
    ranks.run(2, on_rank, exacts, tmp_path / "odd")
