"""What each of FastGen's models reads from its config, and the options that it cannot honour."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from deepspeed.inference.v2.inference_utils import ActivationType

_TANH_GELUS = "gelu_new", "gelu_fast", "gelu_pytorch_tanh"
EXACT_GELU = "gelu"
_GATES = {"silu": ActivationType.SiGLU, "swish": ActivationType.SiGLU, "relu": ActivationType.ReGLU}
_GATES |= dict.fromkeys(_TANH_GELUS, ActivationType.GEGLU)
_ACTIVATIONS = {"silu": ActivationType.SILU, "relu": ActivationType.RELU}
_ACTIVATIONS |= dict.fromkeys((*_TANH_GELUS, EXACT_GELU), ActivationType.GELU)


def _no_windows(config: Any) -> list[int | None]:
    return [None] * config.num_hidden_layers


def _one_window(config: Any) -> list[int | None]:
    return [config.sliding_window] * config.num_hidden_layers


def _windows_by_layer(config: Any) -> list[int | None]:
    kinds = getattr(config, "layer_types", None) or _no_windows(config)
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def _qwen2_needs(config: Any) -> dict[str, Any]:
    """Before `layer_types`, transformers' attention functions disagreed on Qwen's windows."""
    return {} if hasattr(config, "layer_types") else {"use_sliding_window": False}


def _qwen2_moe_needs(config: Any) -> dict[str, Any]:
    width = config.moe_intermediate_size * config.num_experts_per_tok
    every_layer = {"decoder_sparse_step": 1, "mlp_only_layers": [], "qkv_bias": True}
    return _qwen2_needs(config) | every_layer | {"shared_expert_intermediate_size": width}


def _opt_needs(config: Any) -> dict[str, Any]:
    switches = "do_layer_norm_before", "enable_bias", "layer_norm_elementwise_affine"
    return dict.fromkeys((*switches, "tie_word_embeddings"), True) | {
        "word_embed_proj_dim": config.hidden_size,
        "_remove_final_layer_norm": False,
    }


def _falcon_needs(config: Any) -> dict[str, Any]:
    needs = {"alibi": False, "bias": False, "parallel_attn": True}
    layout = {"num_ln_in_parallel_attn": 2} if config.new_decoder_architecture else {}
    return needs | (layout or {"multi_query": True}) | {"ffn_hidden_size": 4 * config.hidden_size}


class Family(NamedTuple):
    # Takes a config to the values that some of its options must have, if it has them at all.
    needs: Callable[[Any], Mapping[str, Any]] = lambda config: {}
    windows: Callable[[Any], list[int | None]] = _no_windows
    epsilon: str = "rms_norm_eps"  # This and the next are names in the config.
    activation: str = "hidden_act"
    activations: Mapping[str, Any] = _GATES
    has_rope: bool = True
    rotates_only_in_windows: bool = False  # Unless the model has no window at all.


_EXAONE = Family(windows=_windows_by_layer, rotates_only_in_windows=True)

# The keys are the names of DeepSpeed's classes.
FAMILIES = {
    "Llama2InferenceModel": Family(lambda _: {"attention_bias": False, "mlp_bias": False}),
    "MistralInferenceModel": Family(windows=_one_window),
    "MixtralInferenceModel": Family(windows=_one_window),
    "Qwen2InferenceModel": Family(_qwen2_needs, _windows_by_layer),
    "Qwen2MoeInferenceModel": Family(_qwen2_moe_needs, _windows_by_layer),
    "Phi3InferenceModel": Family(windows=_one_window),
    "PhiInferenceModel": Family(
        lambda _: {"qk_layernorm": False}, epsilon="layer_norm_eps", activations=_ACTIVATIONS
    ),
    "OPTInferenceModel": Family(
        _opt_needs,
        epsilon="",
        activation="activation_function",
        activations=_ACTIVATIONS,
        has_rope=False,
    ),
    "FalconInferenceModel": Family(
        _falcon_needs,
        epsilon="layer_norm_epsilon",
        activation="activation",
        activations=_ACTIVATIONS,
    ),
    "Exaone4InferenceModel": _EXAONE,
    "Exaone4_5InferenceModel": _EXAONE,
}


def objections(family: Family, config: Any) -> Iterator[str]:
    """Yields each option of the config that FastGen's model would ignore or trip over."""
    for option, needed in family.needs(config).items():
        if (value := getattr(config, option, None)) not in (None, needed):
            yield f"{option} is {value!r}, and must be {needed!r}"
    if (name := getattr(config, family.activation)) not in family.activations:
        yield f"{family.activation} is {name!r}, and must be one of {', '.join(family.activations)}"
    if getattr(config, "is_causal", True) is False:
        yield "is_causal is False, and must be True"
