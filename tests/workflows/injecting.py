"""Small models of transformers', and comparing one with its injected copy."""

import copy
from unittest import mock

import deepspeed
import torch
import transformers

TOLERANCES = {"rtol": 1e-4, "atol": 1e-4}
VOCABULARY = 97
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GPT = {"n_embd": 60, "n_head": 6, "n_layer": 2, "n_positions": 1400}
LAYERS = {"hidden_size": 60, "num_attention_heads": 6, "num_hidden_layers": 2}
LLAMA = {**LAYERS, "intermediate_size": 78}
DECODERS = {
    "gpt2": ("gpt2", {**GPT, "n_inner": 54}),
    "gpt2 with options": (
        "gpt2",
        {
            **GPT,
            "n_embd": 42,
            "n_inner": 55,
            "activation_function": "relu",
            "scale_attn_by_inverse_layer_idx": True,
            "attn_implementation": "eager",  # The others of transformers 4.52.4 ignore that option.
        },
    ),
    "llama": ("llama", {**LLAMA, "rope_theta": 500.0}),
    "llama with groups": ("llama", {**LLAMA, "intermediate_size": 77, "num_key_value_heads": 2}),
    "gptj": ("gptj", {**GPT, "rotary_dim": 6}),
    "gpt_neo": (
        "gpt_neo",
        {
            **LAYERS,
            "num_layers": 2,
            "attention_types": [[["global", "local"], 1]],
            "window_size": 4,
        },
    ),
    "opt": ("opt", {**LAYERS, "ffn_dim": 50, "word_embed_proj_dim": 60}),
}
ENCODERS = {
    "bert": {**LAYERS, "intermediate_size": 78},
    "roberta": {**LAYERS, "intermediate_size": 240},
    "distilbert": {"dim": 60, "n_heads": 6, "n_layers": 2, "hidden_dim": 77},
}


def new_model(name, **changes):
    if name in ENCODERS:
        head, kind, options = transformers.AutoModelForMaskedLM, name, ENCODERS[name]
    else:
        head, (kind, options) = transformers.AutoModelForCausalLM, DECODERS[name]
    model = head.from_config(transformers.AutoConfig.for_model(kind, **TOKENS | options | changes))
    with torch.no_grad():  # Biases start at zero, and weights too small for attention to matter.
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
    return model.eval()


def prompts(device, side="left", lengths=(9, 4, 1)):
    return padded([torch.randint(2, VOCABULARY, [length]) for length in lengths], side, device)


def inject(model, dtype=torch.float32, **options):
    # Whether DeepSpeed's CPU accelerator has float16 depends on the processor.
    dtypes = [torch.float32, torch.float16, torch.bfloat16]
    answers = {"supported_dtypes": lambda: dtypes, "is_fp16_supported": lambda: True}
    with mock.patch.multiple(deepspeed.get_accelerator(), **answers):
        engine = deepspeed.init_inference(
            copy.deepcopy(model), dtype=dtype, replace_with_kernel_inject=True, **options
        )
    kind = deepspeed.ops.transformer.DeepSpeedTransformerInference
    assert (
        sum(isinstance(each, kind) for each in engine.modules()) == model.config.num_hidden_layers
    )
    return engine


def padded(rows, side, device):
    tokens = torch.zeros(len(rows), max(map(len, rows)), dtype=torch.int64)
    mask = torch.zeros_like(tokens)
    for index, row in enumerate(rows):
        place = slice(-len(row), None) if side == "left" else slice(len(row))
        tokens[index, place], mask[index, place] = torch.as_tensor(row), 1
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def greedy(model, inputs, tokens, **options):
    return model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)


@torch.no_grad()
def assert_same_logits(engine, original, inputs):
    actual, expected = engine(**inputs).logits, original(**inputs).logits
    assert actual.isfinite().all()
    is_text = inputs["attention_mask"] == 1
    torch.testing.assert_close(actual[is_text], expected[is_text], **TOLERANCES)
