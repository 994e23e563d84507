"""The layer's forward pass. Every value has a row for each token.

pre-norm                                post-norm
middle = x + drop(attend(norm(x)))      middle = x + drop(attend(x))
y = middle + drop(mlp(norm(middle)))    y = norm(norm(middle) + drop(mlp(norm(middle))))
"""

from __future__ import annotations  # torch 2.4 cannot compile those of the inner functions.

from typing import NamedTuple

from opkiln.deepspeed._ops.transformer.arguments import Settings, Weights
from opkiln.deepspeed._ops.transformer.steps import Steps, Value
from opkiln.ops._self_attention import SelfAttention


class Kept(NamedTuple):
    """What the backward pass reads. A product's operand is None if it is recomputed or unneeded."""

    keys: Value = None  # Those of the three dropouts, unless they drop nothing.
    outer: Value = None  # The input of the norm with `norm_w`, which is the first or the last.
    outer_statistics: Value = None
    qkv_operand: Value = None
    packed: Value = None  # torch's attention saves this and the next two by itself.
    mask: Value = None
    softmax_statistics: Value = None
    context: Value = None  # The attention's output.
    middle: Value = None
    middle_statistics: Value = None
    inter_operand: Value = None
    inner: Value = None  # The activation's input, without its bias.
    activated: Value = None


# The dropouts, in the order of their keys.
AFTER_ATTENTION, AFTER_MLP, IN_ATTENTION = _DROPOUTS = range(3)


def key_of(keys: Value, dropout: int) -> Value:
    return None if keys is None else keys.select(0, dropout)


def self_attention(
    packed: Value, mask: Value, keys: Value, settings: Settings, batch: int, tokens: int
) -> SelfAttention:
    heads, ratio = settings.options.heads, settings.options.attn_dropout_ratio
    packed = packed.unflatten(0, (batch, tokens))
    return SelfAttention(packed, mask, key_of(keys, IN_ATTENTION), heads, ratio)


def run(
    steps: Steps,
    hidden_states: Value,
    attention_mask: Value,
    w: Weights,
    settings: Settings,
) -> Value:
    """Returns the layer's output, in the shape of `hidden_states`."""
    batch, tokens, _ = hidden_states.shape
    options, dtype, trained = settings.options, settings.dtype, settings.trained
    ratio, is_pre_norm = options.hidden_dropout_ratio, options.pre_layer_norm
    # Under `normalize_invertible`, DeepSpeed saves memory by inverting the norm, which loses
    # precision and fails where a weight is zero. Recomputing the norm's output saves as much.
    recomputes_norms = options.normalize_invertible

    def outer_norm(x: Value) -> Value:
        normed, statistics = steps.norm(x, w.norm_w, w.norm_b, options.layer_norm_eps)
        steps.keep(outer=x, outer_statistics=statistics)
        return normed

    def project(x: Value) -> Value:
        operand = steps.converted(outer_norm(x) if is_pre_norm else x, dtype)
        if trained.attn_qkvw and not (is_pre_norm and recomputes_norms):
            steps.keep(qkv_operand=operand)
        return steps.linear(operand, w.attn_qkvw, w.attn_qkvb)

    def attend(packed: Value, keys: Value) -> Value:
        if not settings.has_own_attention:
            context = steps.torch_attention(settings, batch, tokens, packed, attention_mask)
            steps.keep(context=context if trained.attn_ow else None)
            return context
        given = self_attention(packed, attention_mask, keys, settings, batch, tokens)
        context, statistics = steps.attention(given)
        steps.keep(packed=packed, mask=given.mask, softmax_statistics=statistics, context=context)
        return context

    def widen(x: Value) -> tuple[Value, Value]:
        normed, statistics = steps.norm(x, w.attn_nw, w.attn_nb, options.layer_norm_eps)
        operand = steps.converted(normed, dtype)
        steps.keep(middle=x, middle_statistics=statistics)
        if trained.inter_w and not recomputes_norms:
            steps.keep(inter_operand=operand)
        return steps.linear(operand, w.inter_w), normed

    def narrow(inner: Value) -> Value:
        activated = steps.gelu(inner, w.inter_b)
        steps.keep(inner=inner)
        if trained.output_w and not options.gelu_checkpoint:
            steps.keep(activated=activated)
        return steps.linear(activated, w.output_w)

    drops = ratio or (options.attn_dropout_ratio and settings.has_own_attention)
    keys = steps.new_keys(hidden_states, len(_DROPOUTS)) if drops else None
    steps.keep(keys=keys)

    # `x` and `branch` are reused so that, op by op, each tensor is freed once it has been read.
    x = steps.as_rows(hidden_states)
    branch = steps.recomputed_if(is_pre_norm and recomputes_norms, project, x)
    branch = attend(branch, keys)
    branch = steps.linear(branch, w.attn_ow)
    x = steps.dropout(branch, w.attn_ob, x, key_of(keys, AFTER_ATTENTION), ratio, x.dtype)

    branch, normed = steps.recomputed_if(recomputes_norms, widen, x)
    x, normed = x if is_pre_norm else normed, None
    branch = steps.recomputed_if(options.gelu_checkpoint, narrow, branch)
    x = steps.dropout(branch, w.output_b, x, key_of(keys, AFTER_MLP), ratio, x.dtype)
    return steps.reshaped(x if is_pre_norm else outer_norm(x), hidden_states.shape)
