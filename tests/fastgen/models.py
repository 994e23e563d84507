"""Tiny models of each family, with seeded weights, and engines for them."""

import copy
import logging

import torch
import transformers

VOCABULARY = 101
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "max_position_embeddings": 256, "initializer_range": 0.1}
SIZES |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
# Three query heads share a key head, and the epsilon is large enough to show.
LLAMA = {"intermediate_size": 64, "num_key_value_heads": 2, "rms_norm_eps": 0.02}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [9.0] * 4}
HYBRID = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
FALCON = {"layer_norm_epsilon": 0.02, "rope_theta": 50.0}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}

# Each has transformers' model type, and the options of its config.
DENSE = {
    "llama": ("llama", LLAMA),
    "llama 3.2": ("llama", LLAMA | {"rope_scaling": LLAMA_3, "tie_word_embeddings": True}),
    "mistral": ("mistral", LLAMA | {"sliding_window": 8, "head_dim": 24}),
    "qwen2": ("qwen2", LLAMA | {"rope_scaling": YARN, "tie_word_embeddings": True}),
    "qwen2 with windows": ("qwen2", LLAMA | HYBRID | {"use_sliding_window": True}),
    "phi3": ("phi3", LLAMA | {"sliding_window": 140}),
    "phi4-mini": (
        "phi3",
        LLAMA
        | {"rope_scaling": LONGROPE, "partial_rotary_factor": 0.5}
        | {"original_max_position_embeddings": 160},
    ),
    "phi": ("phi", {"intermediate_size": 64, "layer_norm_eps": 0.02}),
    "opt": ("opt", {"ffn_dim": 64, "init_std": 0.1}),
    "galactica": ("opt", {"ffn_dim": 64, "init_std": 0.1, "activation_function": "gelu"}),
    "falcon": ("falcon", FALCON),
    "falcon-40b": ("falcon", FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "exaone4": ("exaone4", LLAMA | HYBRID),
}
WITH_EXPERTS = {
    "mixtral": ("mixtral", LLAMA | {"num_local_experts": 5, "sliding_window": 8}),
    "qwen2_moe": ("qwen2_moe", LLAMA | QWEN_EXPERTS | {"shared_expert_intermediate_size": 96}),
}
MODELS = DENSE | WITH_EXPERTS


def saved(name, folder, dtype=torch.float16, shard_size="1GB", **changes):
    """Saves the model, and returns it in float32 with the same values."""
    kind, options = MODELS[name]
    # transformers edits the dictionaries that it is given.
    options = copy.deepcopy(SIZES | options | changes)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for each in model.parameters():
        if each.dim() == 1:
            each.data += 0.2 * torch.randn_like(each)
        each.data = each.data.to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model.float().eval()


def on_the_grid_of_fp6(weight):
    """E3M2 has two bits of mantissa and exponents from -2 to 4. Each row's largest becomes 28."""
    scales = weight.abs().amax(1, keepdim=True) / 28
    steps = 2 ** ((weight / scales).abs().log2().floor().clamp(min=-2) - 2)
    return (weight / scales / steps).round() * steps * scales


def engine(folder, blocks=8, options=None, **limits):
    from deepspeed.inference.v2 import RaggedInferenceEngineConfig, build_hf_engine

    limits = {"max_ragged_batch_size": 160, "max_ragged_sequence_count": 4} | limits
    limits["memory_config"] = {"mode": "allocate", "size": blocks}
    config = RaggedInferenceEngineConfig(state_manager=limits, **options or {})
    return build_hf_engine(str(folder), config, debug_level=logging.ERROR)


class Conversation:
    """Puts random tokens, and compares the logits with those of each whole sequence."""

    def __init__(self, engine, exact, tolerance=0.005):
        self.engine, self._exact, self._tolerance = engine, exact, tolerance
        self._texts, self._random = {}, torch.Generator().manual_seed(1)

    def start(self, lengths):
        """Returns the function that checks the result, so that the host need not wait for it."""
        size = self._exact.config.get_text_config().vocab_size
        new = {uid: torch.randint(size, (n,), generator=self._random) for uid, n in lengths.items()}
        logits = self.engine.put(list(new), list(new.values()))
        texts = {uid: [*self._texts.get(uid, []), *ids.tolist()] for uid, ids in new.items()}
        self._texts |= texts

        @torch.no_grad()
        def check():
            for row, text in zip(logits.cpu(), texts.values(), strict=True):
                expected = self._exact(torch.tensor([text])).logits[0, -1]
                assert (row - expected).norm() < self._tolerance * expected.norm()

        return check

    def put(self, lengths):
        self.start(lengths)()

    def flush(self, uid):
        self.engine.flush(uid)
        del self._texts[uid]

    def mix_prompts_and_tokens(self):
        """The first sequence crosses into a second block, which does not follow its first."""
        self.put({7: 126, 3: 1, 5: 12})
        self.put({3: 20, 7: 1, 9: 5, 5: 1})
        self.flush(3)
        self.put({7: 17, 3: 2, 9: 1})
        self.put({5: 1, 7: 1})
