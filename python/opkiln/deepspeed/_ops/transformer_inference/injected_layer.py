"""The forward pass of a layer that `init_inference` has injected.

Decoding is bound by the host, so a token takes nine launches and no submodule is called. The KV
cache belongs to the caller: the layer keeps nothing between calls.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln import ops
from opkiln.deepspeed._ops.transformer_inference import elementwise, layer_cache
from opkiln.deepspeed._ops.transformer_inference.linear import product
from opkiln.deepspeed._patches.replaced_layer import ReplacedLayer
from opkiln.ops import _decode, _rope
from opkiln.ops._decode import KVCache
from opkiln.ops._rope import RopeTables

_RMS_NORM = 3  # This is the value of DeepSpeed's NormType.RMSNorm.

Named = dict[str, Any]


def _first(named: Named, *names: str) -> Any:
    """Returns the first of `names` that was passed, as models and releases name arguments
    differently.
    """
    for name in names:
        if (value := named.get(name)) is not None:
            return value
    return None


def _norm(
    config: Any, input: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the norm of `input + residual`, and that sum."""
    size, eps = (config.hidden_size,), config.epsilon
    if config.norm_type == _RMS_NORM:
        if residual is None:
            return ops.rms_norm(input, size, weight, eps), input
        return ops.add_rms_norm(input, residual, size, weight, eps)
    if residual is None:
        return ops.layer_norm(input, size, weight, bias, eps), input
    return ops.add_layer_norm(input, residual, size, weight, bias, eps)


def _row_parallel_linear(
    sublayer: Any, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Applies a linear layer whose input features tensor parallelism may split among the ranks.

    Every rank holds the whole bias, so it is added after the all-reduce.
    """
    config = sublayer.config
    if config.mp_size == 1:
        return product(input, weight, config.transposed_mode, bias)
    from deepspeed import comm

    output = product(input, weight, config.transposed_mode)
    comm.all_reduce(output, group=sublayer.mp_group)
    return output if bias is None else output.add_(bias)


def _rotation(config: Any, named: Named, input: Tensor, length: int) -> RopeTables | None:
    """Returns the RoPE cosines and sines for the new tokens, or None if the model has no RoPE."""
    if not config.rotary_dim or config.rotary_dim < 0:
        return None
    given = named.get("position_embeddings")
    # The model's own tables include its RoPE scaling, so they are preferred.
    if config.rotate_half and isinstance(given, tuple):
        return RopeTables(given[0], given[1], given[0].size(-1) // 2, False)
    positions = named.get("position_ids")
    if positions is None:
        positions = torch.arange(length - input.size(1), length, device=input.device)[None]
    return _rope.tables_at(positions, config.rotary_dim, config.rope_theta, not config.rotate_half)


def _attention(
    sublayer: Any,
    replaced: ReplacedLayer,
    named: Named,
    input: Tensor,
    past: KVCache | None,
    use_cache: bool,
) -> tuple[Tensor, KVCache | None]:
    config, count = sublayer.config, sublayer.num_attention_heads_per_partition
    heads = _decode.AttentionConfig(
        count,
        config.num_kv if config.num_kv > 0 else count,
        replaced["scale"],
        replaced["is_causal"],
        config.window_size if config.local_attention else None,
    )
    packed = product(input, sublayer.attn_qkvw, config.transposed_mode, sublayer.attn_qkvb)
    cache, length = None, input.size(1)
    if use_cache or past is not None:
        cache = _decode.extend_cache(past, packed, heads.cache_shape(packed), config.max_out_tokens)
        length = cache.keys.size(2)
    mask = _first(named, "attention_mask", "attn_mask", "input_mask")
    rotation = _rotation(config, named, input, length)
    context = _decode.attend(packed, heads, mask, rotation, cache)
    return _row_parallel_linear(sublayer, context, sublayer.attn_ow, sublayer.attn_ob), cache


def _mlp(sublayer: Any, replaced: ReplacedLayer, input: Tensor) -> Tensor:
    function, is_gated = elementwise.activation_of(sublayer.config.mlp_act_func_type)
    # Loading Llama from a checkpoint leaves this bias uninitialized.
    bias = None if is_gated else sublayer.inter_b
    chosen = replaced["activation"] or function
    if isinstance(chosen, str):
        inner = product(input, sublayer.inter_w, sublayer.config.transposed_mode)
        inner = elementwise.activated(inner, bias, chosen, is_gated)
    else:
        inner = product(input, sublayer.inter_w, sublayer.config.transposed_mode, bias)
        half = inner.size(-1) // 2
        inner = chosen(inner[..., half:]) * inner[..., :half] if is_gated else chosen(inner)
    return _row_parallel_linear(sublayer, inner, sublayer.output_w, sublayer.output_b)


def _block(
    layer: Any,
    replaced: ReplacedLayer,
    named: Named,
    x: Tensor,
    past: KVCache | None,
    use_cache: bool,
) -> tuple[Tensor, KVCache | None]:
    config, mlp = layer.config, layer.mlp
    if not config.pre_layer_norm:
        attended, cache = _attention(layer.attention, replaced, named, x, past, use_cache)
        x, _ = _norm(config, attended, x, mlp.attn_nw, mlp.attn_nb)
        return _norm(config, _mlp(mlp, replaced, x), x, layer.norm_w, layer.norm_b)[0], cache

    normed, _ = _norm(config, x, None, layer.norm_w, layer.norm_b)
    attended, cache = _attention(layer.attention, replaced, named, normed, past, use_cache)
    if config.mlp_after_attn:
        normed, x = _norm(config, attended, x, mlp.attn_nw, mlp.attn_nb)
        return _mlp(mlp, replaced, normed).add_(x), cache
    if mlp.attn_nw is not None:  # GPT-J has one norm for both branches.
        normed, _ = _norm(config, x, None, mlp.attn_nw, mlp.attn_nb)
    return _mlp(mlp, replaced, normed).add_(attended).add_(x), cache


def forward(layer: Any, replaced: ReplacedLayer, args: tuple[Any, ...], kwargs: Named) -> Any:
    """Takes the arguments of the layer that was replaced, and returns what that one would."""
    named = dict(zip(replaced["parameters"], args, strict=False), **kwargs)
    for name in replaced["refused"]:
        if named.get(name) is not None and named[name] is not False:
            raise NotImplementedError(
                f"An injected layer cannot take {name}; pass replace_with_kernel_inject=False."
            )
    input = named[replaced["parameters"][0]]
    holder = layer_cache.find(named)
    use_cache = holder is not None or bool(_first(named, "use_cache", "get_key_value"))
    past = layer_cache.read(holder, replaced["layer_index"])
    with torch.no_grad():
        x = input if input.dtype is layer.config.dtype else input.to(layer.config.dtype)
        output, cache = _block(layer, replaced, named, x, past, use_cache and replaced["is_causal"])
    present = cache and layer_cache.write(holder, replaced["layer_index"], cache)
    output = output if x is input else output.to(input.dtype)
    # Layers of transformers return a tuple only in the releases where they take
    # `output_attentions`.
    if "output_attentions" not in replaced["parameters"]:
        return output
    return (output,) if present is None else (output, present)
