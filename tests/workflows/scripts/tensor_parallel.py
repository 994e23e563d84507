"""One of two ranks that share each injected layer. It fails if its results are not the model's."""

import torch

import opkiln.deepspeed
from tests.mock_device.session import mock_gpus
from tests.workflows import watching

if __name__ == "__main__":
    opkiln.deepspeed.enable()
    from tests.workflows import injecting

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
