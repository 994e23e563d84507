"""Tiny seeded models, each beside a patched copy."""

import copy

import torch
import transformers

import opkiln.transformers

BATCH, LENGTH, VOCABULARY = 3, 100, 50  # So many tokens take two chunks of the fused loss.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.2,
}
_EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
OPTIONS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {},
    "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 7},
    "mixtral": _EXPERTS | {"num_local_experts": 2},
    "qwen3_moe": _EXPERTS | {"num_experts": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
}


def config_of(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **SIZES | OPTIONS[kind] | changes)


def with_seeded_norms(model):
    for name, each in model.named_parameters():
        if "norm" in name:
            each.data += torch.randn_like(each) / 5
    return model.train()


def tiny(kind="llama", attention="eager", **changes):
    torch.manual_seed(0)
    options = {"attn_implementation": attention, "experts_implementation": "eager"}
    auto = transformers.AutoModelForCausalLM
    return with_seeded_norms(auto.from_config(config_of(kind, **changes), **options))


def patched(model):
    opkiln.transformers.patch(model := copy.deepcopy(model))
    return model


def batch(device="cpu", length=LENGTH, seed=0):
    """Each row has its own padding, and a prompt that is not scored."""
    tokens = torch.randint(2, 48, (BATCH, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(length) < length - torch.arange(BATCH)[:, None]
    labels = tokens.masked_fill(~mask, -100)
    labels[:, : seed + 2] = -100
    inputs = {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels}
    return {name: each.to(device) for name, each in inputs.items()}


def gradients(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def loss_and_gradients(model, inputs):
    model.zero_grad()
    (loss := model(**inputs).loss).backward()
    return loss.detach(), gradients(model)


def assert_same(actual, expected, tolerance=2e-5):
    """The default is for float32, in which any real difference is far larger."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - theirs).float().norm() <= tolerance * theirs.float().norm() != 0


def is_computed(logits):
    return type(logits) is torch.Tensor or isinstance(logits._storage.content, torch.Tensor)


def launched(gpu):
    """A real GPU keeps no log, so its tests pass over what is said of this."""
    return {launch.kernel for launch in gpu._machine.launches} if hasattr(gpu, "_machine") else None
