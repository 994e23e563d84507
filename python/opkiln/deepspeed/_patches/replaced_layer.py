"""Reads from a transformers layer the options that DeepSpeed's kernel injection overlooks.

A container is DeepSpeed's object that holds the original layer, its weights and its model's config.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypedDict

# This maps transformers' names for activations to our kernels'. DeepSpeed would use the tanh
# approximation of GELU even for BERT, which has the exact form.
_ACTIVATIONS = {name: name for name in ("gelu", "relu", "silu")} | {"swish": "silu"}
_ACTIVATIONS |= dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")


class ReplacedLayer(TypedDict):
    """What an injected layer must know about the layer that it replaced.

    This is stored on the injected layer's config, which users may pickle. It is a plain dict so
    that the pickle names no module of opkiln's, and its keys must keep their meaning.
    """

    parameters: tuple[str, ...]  # The parameter names of the original `forward`, in order.
    refused: tuple[str, ...]  # The arguments that the injected layer cannot honour.
    layer_index: int  # The layer's index in the model, and so in the KV cache.
    scale: float
    is_causal: bool
    # The activation is a kernel's name, or the model's own callable if no kernel has it. If it is
    # None, DeepSpeed's config decides.
    activation: str | Callable[[Any], Any] | None


def _head_size(container: Any) -> int:
    return int(container.hidden_size // container.num_attention_heads)


def refuse_dropped_options(container: Any) -> None:
    """Raises if the model has an option whose weights DeepSpeed's layer would drop or misplace."""
    options = container.model_config
    is_dropped = {
        "activation": any(True for _ in getattr(_activation(options), "parameters", tuple)()),
        "add_cross_attention": getattr(options, "add_cross_attention", False),
        "attention_bias": getattr(options, "attention_bias", False) and container.qkvb is None,
        "do_layer_norm_before": not getattr(options, "do_layer_norm_before", True),
        "head_dim": getattr(options, "head_dim", None) not in (None, _head_size(container)),
        "mlp_bias": getattr(options, "mlp_bias", False) and container._h4h_b is None,
        "position_embedding_type": "relative"
        in str(getattr(options, "position_embedding_type", "")),
        "use_parallel_residual": not getattr(options, "use_parallel_residual", True),
    }
    if dropped := [name for name, verdict in is_dropped.items() if verdict]:
        raise NotImplementedError(
            f"DeepSpeed's injected layer would ignore this model's {' and '.join(dropped)}; pass "
            "replace_with_kernel_inject=False."
        )


def output_recorder() -> Any:
    """Returns transformers' function that hooks a layer to collect its hidden states, if any.

    Newer releases install those hooks only on their own layer classes, so an injected layer needs
    its own.
    """
    capturing = sys.modules.get("transformers.utils.output_capturing")
    return getattr(capturing, "install_output_capuring_hook", None)


def _activation(options: Any) -> Any:
    names = "activation_function", "hidden_act", "activation"
    chosen = next((getattr(options, name) for name in names if hasattr(options, name)), None)
    if not isinstance(chosen, str):
        return chosen
    return _ACTIVATIONS.get(chosen) or sys.modules["transformers.activations"].ACT2FN[chosen]


def describe(container: Any) -> ReplacedLayer:
    options = container.model_config
    scale = 1.0
    if container.scale_attention and getattr(options, "scale_attn_weights", True):
        scale = _head_size(container) ** -0.5
    if getattr(options, "scale_attn_by_inverse_layer_idx", False):
        scale /= container.layer_id + 1
    parameters = tuple(inspect.signature(type(container.child).forward).parameters)[1:]
    refused = ["output_attentions", "head_mask", "layer_head_mask", "encoder_hidden_states"]
    if "output_attentions" not in parameters and output_recorder() is None:
        refused.append("output_hidden_states")
    return ReplacedLayer(
        parameters=parameters,
        refused=tuple(refused),
        layer_index=container.layer_id,
        scale=scale,
        is_causal=container.triangular_masking or getattr(options, "is_decoder", False),
        activation=_activation(options),
    )


def correct(config: Any, container: Any) -> None:
    """Corrects DeepSpeed's config, which assumes an MLP of four times the width, and no GQA."""
    config.intermediate_size = container._4hh_w.numel() // config.hidden_size
    key_heads = getattr(container.model_config, "num_key_value_heads", None)
    if key_heads not in (None, config.heads):
        if config.mp_size > 1:
            raise NotImplementedError(
                "Kernel injection cannot split a model with num_key_value_heads among ranks; pass "
                "replace_with_kernel_inject=False."
            )
        config.num_kv = key_heads
    # DeepSpeed takes DistilBERT for a pre-norm model.
    if hasattr(container.child, "sa_layer_norm"):
        config.pre_layer_norm = False
