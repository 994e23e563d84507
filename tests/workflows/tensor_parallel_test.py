"""Kernel injection on two ranks that share each layer, each with a mock GPU."""

import torch

from tests.mock_device.session import mock_gpus
from tests.support import ranks
from tests.workflows import injecting, watching


def on_rank(_):
    with mock_gpus("gfx942") as machine, watching.no_compiler():
        for name in ("gpt2", "llama", "gptj", "bert"):
            torch.manual_seed(0)
            original = injecting.new_model(name)
            inputs = injecting.prompts("cpu")
            engine = injecting.inject(original, tensor_parallel={"tp_size": 2})
            assert engine.module.num_parameters() < original.num_parameters()
            injecting.assert_same_logits(engine, original, inputs)
            if name != "bert":
                texts = [injecting.greedy(each, inputs, 4) for each in (engine, original)]
                assert torch.equal(*texts)
    assert "decode_float32" in {launch.kernel for launch in machine.launches}


def test_two_ranks_give_the_models_logits_and_text():
    ranks.run(2, on_rank)
