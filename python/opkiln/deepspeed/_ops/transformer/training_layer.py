"""What `DeepSpeedTransformerLayer` computes, as a function that torch can differentiate."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from opkiln import ops
from opkiln._core import checks
from opkiln.deepspeed._ops.transformer import dropout_seeds
from opkiln.ops import _decode

Result = TypeVar("Result")


class Options(NamedTuple):
    """A layer's settings, under the names that DeepSpeedTransformerConfig gives them."""

    heads: int
    attn_dropout_ratio: float
    hidden_dropout_ratio: float
    layer_norm_eps: float
    seed: int  # If it is negative, dropout follows torch's seed.
    pre_layer_norm: bool
    attn_dropout_checkpoint: bool
    normalize_invertible: bool
    gelu_checkpoint: bool


class Weights(NamedTuple):
    """A layer's parameters, under the names that DeepSpeedTransformerLayer gives them."""

    attn_qkvw: Tensor
    attn_qkvb: Tensor
    attn_ow: Tensor
    attn_ob: Tensor
    attn_nw: Tensor
    attn_nb: Tensor
    inter_w: Tensor
    inter_b: Tensor
    output_w: Tensor
    output_b: Tensor
    norm_w: Tensor
    norm_b: Tensor


def _recomputed_if(
    is_wanted: bool, function: Callable[[Tensor], Result], input: Tensor, *, uses_rng: bool = False
) -> Result:
    """Calls `function`, under activation checkpointing if `is_wanted`.

    Recomputation stops once the backward pass has what it needs, so a GEMM that ends `function` is
    not repeated.
    """
    if not (is_wanted and torch.is_grad_enabled()):
        return function(input)
    result: Result = checkpoint(function, input, use_reentrant=False, preserve_rng_state=uses_rng)
    return result


class _Layer(NamedTuple):
    options: Options
    weights: Weights
    mask: Tensor | None
    is_training: bool

    def ratio(self, configured: float) -> float:
        return max(configured, 0.0) * self.is_training  # DeepSpeed's default is -1.

    def dropped(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.ratio(self.options.hidden_dropout_ratio))

    def norm(self, x: Tensor, residual: Tensor | None, *affine: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the LayerNorm of `x + residual`, and that sum."""
        (weight, bias), eps = affine, self.options.layer_norm_eps
        if residual is None:
            return ops.layer_norm(x, x.size(2), weight, bias, eps), x
        return ops.add_layer_norm(x, residual, x.size(2), weight, bias, eps)

    def norm_then_linear(
        self, x: Tensor, residual: Tensor | None, affine: tuple[Tensor, Tensor], *linear: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns linear(norm(x + residual)), and the residual for the next sublayer.

        Under `normalize_invertible`, DeepSpeed saves memory by inverting the norm, which loses
        precision and fails where a weight is zero. This keeps the norm's input and recomputes its
        output, which saves as much.
        """
        if self.options.normalize_invertible and residual is not None:
            x, residual = x + residual, None

        def function(x: Tensor) -> tuple[Tensor, Tensor]:
            normed, total = self.norm(x, residual, *affine)
            product = functional.linear(normed, *linear)
            return product, total if self.options.pre_layer_norm else normed

        return _recomputed_if(self.options.normalize_invertible, function, x)

    def attention(self, packed: Tensor) -> Tensor:
        count, dropout = self.options.heads, self.ratio(self.options.attn_dropout_ratio)
        heads = _decode.AttentionConfig(count, count, (packed.size(2) // (3 * count)) ** -0.5)
        attend = functools.partial(_decode.attend, heads=heads, mask=self.mask, dropout=dropout)
        # Fused attention stores no probabilities anyway, but torch lacks it on some GPUs.
        context = _recomputed_if(
            self.options.attn_dropout_checkpoint, attend, packed, uses_rng=True
        )
        return self.dropped(functional.linear(context, self.weights.attn_ow, self.weights.attn_ob))

    def mlp_output(self, inner: Tensor) -> Tensor:
        def function(inner: Tensor) -> Tensor:
            activated = ops.bias_activation(inner, self.weights.inter_b, "gelu_tanh")
            return functional.linear(activated, self.weights.output_w, self.weights.output_b)

        return self.dropped(_recomputed_if(self.options.gelu_checkpoint, function, inner))

    def run(self, x: Tensor) -> Tensor:
        w, is_pre_norm = self.weights, self.options.pre_layer_norm
        outer, inner = (w.norm_w, w.norm_b), (w.attn_nw, w.attn_nb)
        if is_pre_norm:
            branch, _ = self.norm_then_linear(x, None, outer, w.attn_qkvw, w.attn_qkvb)
        else:
            branch = functional.linear(x, w.attn_qkvw, w.attn_qkvb)
        branch, x = self.norm_then_linear(self.attention(branch), x, inner, w.inter_w)
        branch = self.mlp_output(branch)
        return branch + x if is_pre_norm else self.norm(branch, x, *outer)[0]


def run(
    options: Options, weights: Weights, input: Tensor, mask: Tensor | None, is_training: bool
) -> Tensor:
    checks.check("hidden_states", input)
    width = weights.norm_w.numel()
    if input.dim() != 3 or input.size(2) != width:
        raise ValueError(
            f"hidden_states must be [batch, tokens, {width}], not {tuple(input.shape)}."
        )
    drops = is_training and max(options.attn_dropout_ratio, options.hidden_dropout_ratio) > 0
    is_seeded = drops and options.seed >= 0
    with (
        dropout_seeds.seeded(options.seed, input.device) if is_seeded else contextlib.nullcontext()
    ):
        return _Layer(options, weights, mask, is_training).run(input)


def forward(layer: Any, hidden_states: Tensor, attention_mask: Tensor | None) -> Any:
    """Replaces `DeepSpeedTransformerLayer.forward`."""
    options = Options(*(getattr(layer.config, name) for name in Options._fields))
    weights = Weights(*(getattr(layer, name) for name in Weights._fields))
    output = run(options, weights, hidden_states, attention_mask, layer.training)
    return (output,) if layer.config.return_tuple else output
