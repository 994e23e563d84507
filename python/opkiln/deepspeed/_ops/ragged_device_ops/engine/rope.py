"""Takes a model's RoPE from transformers' own module for it, which knows every kind of scaling."""

import importlib
from typing import Any, NamedTuple

from torch import Tensor


class Rope(NamedTuple):
    frequencies: Tensor
    magnitude: float
    # Past so many tokens, transformers would change the frequencies of keys that are cached here.
    most_tokens: int | None


def of_config(config: Any) -> Rope:
    transformers = importlib.import_module("transformers")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"FastGen needs one of transformers' configs, not {type(config).__name__}."
        )
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    name = model.__name__.replace("ForCausalLM", "RotaryEmbedding")
    module = getattr(importlib.import_module(model.__module__), name)(config=config)
    most_tokens = None
    if module.rope_type == "longrope":
        scaling = getattr(config, "rope_parameters", None) or vars(config)
        most_tokens = scaling.get("original_max_position_embeddings")
    if module.rope_type in ("longrope", "dynamic"):
        most_tokens = most_tokens or config.max_position_embeddings
    return Rope(module.inv_freq.float(), float(module.attention_scaling), most_tokens)
