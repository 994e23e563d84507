"""`build_hf_engine` and `put` give transformers' logits, or refuse the model by name."""

import copy

import pytest
import safetensors.torch
import torch
import transformers

from tests.fastgen import models
from tests.fastgen.models import Conversation


@pytest.mark.parametrize("name", models.MODELS)
def test_the_logits_are_those_of_transformers(gpu, name, tmp_path):
    exact = models.saved(name, tmp_path)
    Conversation(models.engine(tmp_path), exact).mix_prompts_and_tokens()


@pytest.mark.parametrize("name", ["llama 3.2", "qwen2"])
def test_bfloat16_with_a_tied_head_in_several_files(gpu, name, tmp_path):
    exact = models.saved(name, tmp_path, torch.bfloat16, shard_size="50KB")
    Conversation(models.engine(tmp_path), exact, 8 * 0.005).put({0: 9, 1: 30})


def test_the_text_of_exaone_4_5(gpu, tmp_path):
    exact = models.saved("exaone4", tmp_path / "text", rope_scaling=models.LLAMA_3)
    transformers.Exaone4_5_Config(
        text_config=exact.config.to_dict() | {"dtype": "float16"}
    ).save_pretrained(tmp_path)
    weights = {
        name.replace("model.", "model.language_model.", 1): each.half()
        for name, each in exact.state_dict().items()
    }
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    Conversation(models.engine(tmp_path), exact).put({0: 20, 1: 3})


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("opt", torch.float16)])
def test_fp6_keeps_weights_that_are_on_its_grid(gpu, name, dtype, tmp_path):
    exact = models.saved(name, tmp_path, dtype)
    for key, weight in exact.named_parameters():
        if ".layers." in key and weight.dim() == 2:
            weight.data = models.on_the_grid_of_fp6(weight.data)
    copy.deepcopy(exact).to(dtype).save_pretrained(tmp_path)
    engine = models.engine(tmp_path, options={"quantization": {"quantization_mode": "wf6af16"}})
    Conversation(engine, exact, 5 * torch.finfo(dtype).eps).put({0: 20, 1: 3})


def test_a_serialized_engine_comes_back(gpu, tmp_path):
    exact = models.saved("mistral", tmp_path / "source")
    models.engine(tmp_path / "source").serialize(str(tmp_path))
    Conversation(models.engine(tmp_path), exact).put({0: 20, 1: 3})


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "llama",
            {"attention_bias": True},
            "llama model: attention_bias is True, and must be False",
        ),
        ("llama", {"hidden_act": "mish"}, "hidden_act is 'mish', and must be one of silu"),
        ("llama", {"head_dim": 20}, "head size is 20"),
        ("llama", {"intermediate_size": 40}, "width is 40"),
        ("llama", {"dtype": torch.float32}, "must be float16 or bfloat16"),
        ("falcon", {"alibi": True}, "alibi is True"),
        ("falcon", {"multi_query": False}, "multi_query is False"),
        ("falcon-40b", {"num_ln_in_parallel_attn": 1}, "num_ln_in_parallel_attn is 1"),
        ("opt", {"tie_word_embeddings": False}, "tie_word_embeddings is False"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm is True"),
        ("qwen2_moe", {"moe_intermediate_size": 64}, "intermediate_size is 96, and must be 192"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(gpu, name, changes, message, tmp_path):
    models.saved(name, tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        models.engine(tmp_path)


@pytest.mark.launches_nothing
def test_another_family_is_refused(gpu, tmp_path):
    transformers.Qwen3Config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="qwen3"):
        models.engine(tmp_path)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.layers.1.mlp.up_proj.weight", "up_proj.weight in layer 1"),
        ("lm_head.weight", "lm_h"),
    ],
)
def test_a_missing_weight_is_named(gpu, key, message, tmp_path):
    models.saved("llama", tmp_path)
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del weights[key]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"The checkpoint lacks .*{message}"):
        models.engine(tmp_path)
