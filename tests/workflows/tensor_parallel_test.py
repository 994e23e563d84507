"""Kernel injection and the hybrid engine on two ranks, each with a mock GPU."""

import importlib

import pytest
import torch

from tests.mock_device.session import mock_gpus
from tests.support import ranks
from tests.workflows import injecting, rlhf, watching

TWO = {"tensor_parallel": {"tp_size": 2}}

# The ranks then need not import what all models share, nor what ZeRO imports on first use.
injecting.new_model("llama")
importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def on_rank(rank, work, *arguments):
    with mock_gpus("gfx942") as machine, watching.no_compiler():
        work(rank, *arguments)
    assert "decode_float32" in {launch.kernel for launch in machine.launches}


def share_each_layer(_, folder):
    for name in ("gpt2", "llama with biases", "gptj", "gpt_neox", "bert", "llama"):
        torch.manual_seed(0)
        original = injecting.new_model(
            name, **{"num_key_value_heads": 2} if name == "llama" else {}
        )
        inputs = injecting.prompts("cpu")
        engine = injecting.inject(original, **TWO, save_mp_checkpoint_path=f"{folder}/{name}")
        assert engine.module.num_parameters() < original.num_parameters()
        injecting.assert_same_logits(engine, original, inputs)
        if name != "bert":
            texts = [injecting.greedy(each, inputs, 4) for each in (engine, original)]
            assert torch.equal(*texts)
    with pytest.raises(NotImplementedError, match="split among ranks"):
        engine.module.save_pretrained(folder / "plain")
    torch.distributed.barrier()
    for options in (TWO, {}):  # The shards are read as they are, and then joined.
        index = f"{folder}/llama/ds_inference_config.json"
        loaded = injecting.inject_in_place(injecting.on_meta(original), checkpoint=index, **options)
        injecting.assert_same_logits(loaded, original, inputs)


def test_two_ranks_give_the_models_logits_and_text(tmp_path):
    ranks.run(2, on_rank, share_each_layer, tmp_path)


def generate_and_train(rank):
    for name, stage, options in [
        ("opt", 2, {}),
        ("llama", 3, {}),
        ("opt", 3, {"pin_parameters": False}),
    ]:
        torch.manual_seed(0)
        model = injecting.new_model(name)
        engine = rlhf.assert_generates_as_it_trains(model, stage, **options)
        assert len(engine._inference_containers) == 2
    with pytest.raises(NotImplementedError, match="inference_tp_size to 1"):
        rlhf.start(injecting.new_model("llama"), 3, inference_tp_size=2)


def test_the_hybrid_engine_under_zero():
    ranks.run(2, on_rank, generate_and_train)
