"""`build_hf_engine` and `put` give transformers' logits, or refuse the model by name."""

import copy
import json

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


def test_a_bfloat16_qwen_may_pass_the_range_of_float16(gpu, tmp_path):
    exact = models.saved("qwen2", tmp_path, torch.bfloat16)
    exact.model.layers[0].mlp.up_proj.weight.data *= 2**18
    copy.deepcopy(exact).bfloat16().save_pretrained(tmp_path)
    Conversation(models.engine(tmp_path), exact, 8 * 0.005).put({0: 9})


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


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", torch.bfloat16), ("opt", torch.float16), ("qwen2_moe", torch.float16)],
)
def test_fp6_keeps_weights_that_are_on_its_grid(gpu, name, dtype, tmp_path):
    exact = models.saved(name, tmp_path, dtype)
    for key, weight in exact.named_parameters():
        if ".layers." in key and weight.dim() == 2 and not key.endswith("gate.weight"):
            weight.data = models.on_the_grid_of_fp6(weight.data)
    copy.deepcopy(exact).to(dtype).save_pretrained(tmp_path)
    engine = models.engine(tmp_path, options={"quantization": {"quantization_mode": "wf6af16"}})
    Conversation(engine, exact, 5 * torch.finfo(dtype).eps).put({0: 20, 1: 3})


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
        ("llama", {"dtype": torch.float32}, "dtype is float32, and must be float16 or bf"),
        ("llama", {"hidden_size": 102, "head_dim": 16}, "hidden_size is 102"),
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


@pytest.mark.parametrize("keeps_attention", [False, True])
def test_a_subclass_is_mended_beneath_its_own_methods(gpu, keeps_attention, tmp_path, monkeypatch):
    from deepspeed.inference.v2.model_implementations import DSTransformerModelBase
    from deepspeed.inference.v2.model_implementations.mistral import policy
    from deepspeed.inference.v2.modules.configs import RotateHalfConfig

    class Mine(policy.MistralInferenceModel):
        if keeps_attention:  # DeepSpeed's module has no window, but takes a head of 24 with us.
            make_attn_layer = DSTransformerModelBase.make_attn_layer
            positional_embedding_config = property(lambda _: RotateHalfConfig())

    monkeypatch.setattr(policy, "MistralInferenceModel", Mine)
    exact = models.saved("mistral", tmp_path, sliding_window=None if keeps_attention else 8)
    engine = models.engine(tmp_path)
    assert isinstance(engine.model(), Mine)
    assert (type(engine.model().attn).__name__ == "DSDenseBlockedAttention") == keeps_attention
    Conversation(engine, exact).mix_prompts_and_tokens()


@pytest.mark.launches_nothing
def test_with_the_op_skipped_deepspeeds_limits_stand(gpu, monkeypatch):
    from deepspeed.inference.v2.kernels.ragged_ops import LinearBlockedKVCopy

    LinearBlockedKVCopy(24, 3, 1, torch.float16)
    monkeypatch.setenv("OPKILN_DEEPSPEED_SKIP", "ragged_device_ops")
    with pytest.raises(ValueError, match="Unsupported head size: 24"):
        LinearBlockedKVCopy(24, 3, 1, torch.float16)


def test_a_serialized_engine_comes_back(gpu, tmp_path):
    exact = models.saved("mistral", tmp_path / "source")
    models.engine(tmp_path / "source").serialize(str(tmp_path))
    Conversation(models.engine(tmp_path), exact).put({0: 20, 1: 3})


def resave(folder, change):
    """Replaces the weights with a file of the older kind, once `change` has edited them."""
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    change(weights)
    torch.save(weights, folder / "pytorch_model.bin")


def test_a_checkpoint_with_old_spellings_and_only_its_head(gpu, tmp_path):
    exact = models.saved("llama 3.2", tmp_path, hidden_act="relu", rope_theta=500.0)
    options = models.SIZES | models.MODELS["llama 3.2"][1] | {"model_type": "llama"}
    options |= {"hidden_act": "relu", "rope_theta": 500.0, "torch_dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(options))
    resave(tmp_path, lambda it: it.update({"lm_head.weight": it.pop("model.embed_tokens.weight")}))
    Conversation(models.engine(tmp_path), exact).put({0: 40, 1: 3})


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("key", "rows", "message"),
    [
        (UP, 0, "lacks .*up_proj.weight in layer 1"),
        ("lm_head.weight", 0, "lacks lm_head.weight"),
        (UP, 32, r"up_proj.weight is \(32, 96\), but its config says \(64, 96\)"),
        ("model.embed_tokens.weight", 90, r"is \(90, 96\), but its config says \(101, 96\)"),
    ],
)
def test_a_missing_or_misshapen_weight_is_named(gpu, key, rows, message, tmp_path):
    models.saved("llama", tmp_path)
    resave(tmp_path, lambda it: it.update({key: it[key][:rows]}) if rows else it.pop(key))
    with pytest.raises(ValueError, match=message):
        models.engine(tmp_path)
