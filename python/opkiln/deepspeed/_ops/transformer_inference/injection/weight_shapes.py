"""Checks that a layer's weights suit its input and each other, under DeepSpeed's names for them."""

from collections.abc import Sequence
from typing import Any

from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops.transformer_inference.injection.block import Linear, Options, Weights
from opkiln.ops._decode import AttentionConfig


def _check_vector(name: str, vector: TensorSpec | None, size: Any, why: str) -> None:
    if vector is not None and vector.numel() != size:
        raise ValueError(f"{name} must have the shape ({size},), {why}, not {tuple(vector.shape)}.")


def _outputs(stem: str, linears: Sequence[Linear], x: TensorSpec, inputs: Any, why: str) -> Any:
    """Checks linear layers that read the same features, and returns how many they write in all."""
    total = 0
    for weight, bias, has_inputs_first in linears:
        if weight.dim() != 2:
            raise ValueError(f"{stem}w must be a matrix, not {tuple(weight.shape)}.")
        if weight.dtype != x.dtype:
            raise TypeError(f"{stem}w must be {x.dtype} like attn_qkvw, not {weight.dtype}.")
        taken, outputs = weight.shape if has_inputs_first else weight.shape[::-1]
        if taken != inputs:
            raise ValueError(f"{stem}w must take {inputs} features, {why}, not {taken}.")
        if bias is not None and bias.numel() != 1:  # torch broadcasts a single number.
            _check_vector(f"{stem}b", bias, outputs, f"to suit {stem}w")
        total += outputs
    return total


def check(x: TensorSpec, options: Options, weights: Weights, heads: AttentionConfig) -> None:
    width, why = x.size(2), "to suit hidden_states"
    weight, _, has_inputs_first = weights.qkv[0]
    if weight.dim() == 2 and (taken := weight.size(0 if has_inputs_first else 1)) != width:
        raise ValueError(
            f"hidden_states must be [batch, tokens, {taken}], to suit attn_qkvw, not {x.shape}."
        )
    packed = _outputs("attn_qkv", weights.qkv, x, width, why)
    context = heads.queries * heads.cache_shape_for((*x.shape[:2], packed))[3]
    inner = _outputs("inter_", weights.mlp_input, x, width, why) // (2 if options.is_gated else 1)
    for stem, linear, inputs, source in (
        ("attn_o", weights.attention_output, context, "attn_qkvw"),
        ("output_", weights.mlp_output, inner, "inter_w"),
    ):
        weight, _, has_inputs_first = linear
        if weight.dim() == 2 and (outputs := weight.size(has_inputs_first)) != width:
            raise ValueError(f"{stem}w must give {width} features, {why}, not {outputs}.")
        _outputs(stem, [linear], x, inputs, f"to suit {source}")
    stems = ("norm_", "attn_n") if options.is_pre_norm else ("attn_n", "norm_")
    for stem, (weight, bias) in zip(stems, (weights.first_norm, weights.second_norm), strict=True):
        _check_vector(f"{stem}w", weight, width, why)
        _check_vector(f"{stem}b", bias if options.is_centered else None, width, why)
