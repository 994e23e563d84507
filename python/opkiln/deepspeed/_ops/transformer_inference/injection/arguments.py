"""The arguments of a layer of transformers: which of them opkiln honours, and how it reads them."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from opkiln.deepspeed._ops.transformer_inference.injection import layer_cache
from opkiln.deepspeed._ops.transformer_inference.injection.parts import RefusalError
from opkiln.deepspeed._replaced_layer import ReplacedLayer

MASKS = "attention_mask", "attn_mask"
CACHES = "cache", "past_key_values", "past_key_value", "layer_past"
_CACHES_OF_PAIRS = "past_key_value", "layer_past"  # These may be a layer's own keys and values.
_HONOURED = {
    *MASKS,
    *CACHES,
    *["hidden_states", "x", "causal_attention_mask", "is_causal", "use_cache"],
    *["position_ids", "position_embeddings"],
    # These change nothing without a static cache, or without encoder_hidden_states.
    *["cache_position", "encoder_attention_mask"],
}
# The arguments that reach an attention function through `**kwargs`, and change what it does.
_OF_ATTENTION = ["output_attentions", "head_mask", "position_bias", "softcap"]
_OF_FLASH_ATTENTION = ["cu_seq_lens_q", "cu_seq_lens_k", "sliding_window", "s_aux", "block_table"]


class Arguments(NamedTuple):
    input: Tensor
    mask: Tensor | None
    is_causal: bool  # Whether causality hides keys, beside those that the mask hides.
    positions: Tensor | None
    rope_tables: tuple[Tensor, Tensor] | None
    holder: Any  # The KV cache, in any form that layer_cache takes.
    use_cache: bool


def parameters_of(module: nn.Module) -> tuple[str, ...]:
    """Returns the named parameters of a module's `forward`, in order."""
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return tuple(each.name for each in parameters if each.kind not in variadic)


def output_recorder() -> Callable[..., None] | None:
    """Returns transformers' function that hooks a layer to collect its hidden states, if any."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    return getattr(capturing, "install_output_capuring_hook", None)


def is_flash(model_config: Any) -> bool:
    return "flash" in str(getattr(model_config, "_attn_implementation", None))


def refused_by(layer: nn.Module, attention: nn.Module) -> tuple[str, ...]:
    """Returns every argument that the layer would read, and that its replacement would not."""
    own = parameters_of(layer)
    read = [*own, *parameters_of(attention), *_OF_ATTENTION]
    read += _OF_FLASH_ATTENTION if is_flash(getattr(attention, "config", None)) else []
    # Between 4.54 and 5.0, transformers collects hidden states only from its own classes.
    if "output_attentions" not in own and output_recorder() is None:
        read.append("output_hidden_states")
    return tuple(name for name in dict.fromkeys(read) if name not in _HONOURED)


def check_options(model_config: Any) -> None:
    """Refuses the settings of a config that transformers reads at every call."""
    if getattr(model_config, "output_attentions", False):
        raise RefusalError("An injected layer cannot take the config's output_attentions")
    implementation = getattr(model_config, "_attn_implementation", None)
    if implementation not in (None, "eager", "sdpa") and not is_flash(model_config):
        raise RefusalError(
            f"An injected layer cannot take attn_implementation={implementation!r}",
            "choose 'sdpa' or 'eager'",
        )


def check_prompt(model_config: Any, given: Arguments) -> None:
    """Makes the checks that are too slow to repeat for each new token."""
    check_options(model_config)
    # Flash attention gets no mask for packed sequences, and finds their ends in the positions.
    positions = given.positions if given.mask is None and is_flash(model_config) else None
    if positions is not None and (positions.diff() != 1).any():
        raise RefusalError(
            "An injected layer cannot take position_ids of packed sequences under flash attention",
            "choose attn_implementation='sdpa'",
        )


def _holder(named: dict[str, Any]) -> Any:
    for name in CACHES:
        if (value := named.get(name)) is not None:
            is_pair = isinstance(value, layer_cache.PAIRS)
            if name in _CACHES_OF_PAIRS if is_pair else hasattr(value, "get_seq_length"):
                return value
    return None


def read(replaced: ReplacedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    parameters = replaced["parameters"]
    named = {parameters[index]: each for index, each in enumerate(args[: len(parameters)])}
    named.update(kwargs)
    for name in replaced["refused"]:
        if (value := named.get(name)) is not None and value is not False:
            raise RefusalError(f"An injected layer cannot take {name}")
    input = named[parameters[0]]
    if input.dim() != 3:
        raise ValueError(
            f"{parameters[0]} must be [batch, tokens, width], not {tuple(input.shape)}."
        )
    if (mask := named.get("attention_mask")) is None:
        mask = named.get("attn_mask")
    if (causal_mask := named.get("causal_attention_mask")) is not None:
        mask = causal_mask if mask is None else mask + causal_mask

    is_causal = replaced["is_causal"] if named.get("is_causal") is None else named["is_causal"]
    # Any mask but one of padding says all that a query sees, which may include later tokens.
    is_whole = isinstance(mask, Tensor) and mask.dim() > 2
    if is_whole and not replaced.get("is_always_causal", True):
        is_causal = False

    holder = _holder(named)
    # BERT's layers have no such parameter, and as a decoder they always return their cache.
    use_cache = replaced["is_causal"] and named.get("use_cache", "use_cache" not in parameters)
    return Arguments(
        input,
        mask,
        is_causal,
        named.get("position_ids"),
        named.get("position_embeddings"),
        holder,
        holder is not None or bool(use_cache and returns_tuple(replaced)),
    )


def returns_tuple(replaced: ReplacedLayer) -> bool:
    """Layers of transformers do so only in the releases where they take `output_attentions`."""
    return "output_attentions" in replaced["parameters"]
