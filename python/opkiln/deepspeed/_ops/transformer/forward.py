"""The layer's forward pass on each side of its attention. Every value has a row for each token.

pre-norm                                        post-norm
middle = x + drop(project(attend(norm(x))))     middle = x + drop(project(attend(x)))
output = middle + drop(mlp(norm(middle)))       total = norm(middle) + drop(mlp(norm(middle)))
                                                output = norm(total)
"""

from __future__ import annotations  # torch 2.4 cannot compile those of the inner functions.

from typing import NamedTuple

from opkiln.deepspeed._ops.transformer.arguments import Settings, Weights
from opkiln.deepspeed._ops.transformer.steps import Steps, Value


class Kept(NamedTuple):
    """What the backward pass reads. A product's operand is None if it is recomputed or unneeded."""

    keys: Value = None  # Those of the two dropouts, unless they drop nothing.
    outer: Value = None  # The input of the norm with `norm_w`: the layer's input, or the total.
    outer_statistics: Value = None
    qkv_operand: Value = None
    context: Value = None  # The attention's output.
    middle: Value = None
    middle_statistics: Value = None
    inter_operand: Value = None
    inner: Value = None  # The activation's input, without its bias.
    activated: Value = None


def key_of(keys: Value, index: int) -> Value:
    return None if keys is None else keys.select(0, index)


def before_attention(steps: Steps, hidden_states: Value, w: Weights, settings: Settings) -> Value:
    """Returns the packed queries, keys and values."""
    options, dtype, trained = settings
    is_recomputed = options.pre_layer_norm and options.normalize_invertible

    def project(x: Value) -> Value:
        if options.pre_layer_norm:
            normed, statistics = steps.norm(x, w.norm_w, w.norm_b, options.layer_norm_eps)
            steps.keep(outer=x, outer_statistics=statistics)
            x = normed
        operand = steps.converted(x, dtype)
        if trained.attn_qkvw and not is_recomputed:
            steps.keep(qkv_operand=operand)
        return steps.linear(operand, w.attn_qkvw, w.attn_qkvb)

    return steps.recomputed_if(is_recomputed, project, hidden_states)


def after_attention(
    steps: Steps, hidden_states: Value, context: Value, keys: Value, w: Weights, settings: Settings
) -> Value:
    """Returns the layer's output."""
    options, dtype, trained = settings

    def joined(index: int, branch: Value, bias: Value, residual: Value) -> Value:
        key, ratio = key_of(keys, index), options.hidden_dropout_ratio
        return steps.dropout(branch, bias, residual, key, ratio, residual.dtype)

    # Under `normalize_invertible`, DeepSpeed saves memory by inverting the norm, which loses
    # precision and fails where a weight is zero. Recomputing the norm's output saves as much.
    def widen(middle: Value) -> tuple[Value, Value]:
        normed, statistics = steps.norm(middle, w.attn_nw, w.attn_nb, options.layer_norm_eps)
        operand = steps.converted(normed, dtype)
        steps.keep(middle=middle, middle_statistics=statistics)
        if trained.inter_w and not options.normalize_invertible:
            steps.keep(inter_operand=operand)
        return steps.linear(operand, w.inter_w), normed

    def narrow(inner: Value) -> Value:
        activated = steps.gelu(inner, w.inter_b)
        if trained.output_w and not options.gelu_checkpoint:
            steps.keep(activated=activated)
        return steps.linear(activated, w.output_w)

    middle = joined(0, steps.linear(context, w.attn_ow), w.attn_ob, hidden_states)
    inner, normed = steps.recomputed_if(options.normalize_invertible, widen, middle)
    residual = middle if options.pre_layer_norm else normed
    del middle, normed  # Without gradients, only one of them need outlast the MLP.
    branch = steps.recomputed_if(options.gelu_checkpoint, narrow, inner)
    total = joined(1, branch, w.output_b, residual)
    steps.keep(keys=keys, context=context if trained.attn_ow else None, inner=inner)
    if options.pre_layer_norm:
        return total
    output, statistics = steps.norm(total, w.norm_w, w.norm_b, options.layer_norm_eps)
    steps.keep(outer=total, outer_statistics=statistics)
    return output
