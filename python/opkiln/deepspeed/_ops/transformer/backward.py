"""The layer's own backward pass, in a stage on each side of the attention.

The last result of a stage has the gradients of the parameters that it covers.
"""

from collections.abc import Sequence
from typing import Any

from opkiln.deepspeed._ops.transformer.arguments import Settings, Weights
from opkiln.deepspeed._ops.transformer.forward import (
    AFTER_ATTENTION,
    AFTER_MLP,
    Kept,
    key_of,
)
from opkiln.deepspeed._ops.transformer.steps import Steps, Value


def unpacked(saved: Sequence[Value]) -> tuple[Weights, Kept]:
    """Takes a node's saved tensors, which start with these."""
    weights = Weights(*saved[: len(Weights._fields)])
    return weights, Kept(*saved[len(weights) :][: len(Kept._fields)])


class _Stage:
    """Takes a gradient back through parts of the layer, and notes those of their parameters."""

    def __init__(self, steps: Steps, weights: Weights, settings: Settings) -> None:
        self._steps, self._weights, self._settings = steps, weights, settings
        self.grads = Weights()

    def _dtype(self, name: str) -> Any:
        """Returns the dtype of a parameter's gradient, or None if the parameter is frozen."""
        is_trained = getattr(self._settings.trained, name)
        return getattr(self._weights, name).dtype if is_trained else None

    def _note(self, name: str, grad: Value) -> None:
        self.grads = self.grads._replace(**{name: grad})

    def bias(self, name: str, grad: Value) -> None:
        if dtype := self._dtype(name):
            self._note(name, self._steps.column_sums(grad, dtype))

    def matrix(self, name: str, grad: Value, operand: Value) -> None:
        if self._dtype(name):
            self._note(name, self._steps.product(grad.t(), operand))

    def normed(self, x: Value, weight: Value, bias: Value) -> Value:
        """Recomputes the operand that a norm gave to a product."""
        normed, _ = self._steps.norm(x, weight, bias, self._settings.options.layer_norm_eps)
        return self._steps.converted(normed, self._settings.dtype)

    def norm(
        self, names: tuple[str, str], x: Value, statistics: Value, grad: Value, residual_grad: Value
    ) -> Value:
        weight = getattr(self._weights, names[0])
        dtypes = self._dtype(names[0]), self._dtype(names[1])
        x_grad, *grads = self._steps.norm_backward(
            x, statistics, weight, grad, residual_grad, dtypes
        )
        for name, each in zip(names, grads, strict=True):
            self._note(name, each)
        return x_grad

    def dropout(self, key: Value, grad: Value) -> Value:
        ratio, dtype = self._settings.options.hidden_dropout_ratio, self._settings.dtype
        if not ratio:
            return self._steps.converted(grad, dtype)
        return self._steps.dropout(grad, None, None, key, ratio, dtype)


def to_attention(
    steps: Steps, output_grad: Value, kept: Kept, w: Weights, settings: Settings
) -> tuple[Value, Value, Weights]:
    """Returns the gradients of the attention's residual and of its context."""
    stage, grad = _Stage(steps, w, settings), steps.as_rows(output_grad)
    if not settings.options.pre_layer_norm:
        grad = stage.norm(("norm_w", "norm_b"), kept.outer, kept.outer_statistics, grad, None)
    branch_grad = stage.dropout(key_of(kept.keys, AFTER_MLP), grad)
    stage.bias("output_b", branch_grad)
    activated = kept.activated
    if activated is None and settings.trained.output_w:
        activated = steps.gelu(kept.inner, w.inter_b)
    stage.matrix("output_w", branch_grad, activated)

    inner_grad = steps.gelu_backward(kept.inner, w.inter_b, steps.product(branch_grad, w.output_w))
    stage.bias("inter_b", inner_grad)
    operand = kept.inter_operand
    if operand is None and settings.trained.inter_w:
        operand = stage.normed(kept.middle, w.attn_nw, w.attn_nb)
    stage.matrix("inter_w", inner_grad, operand)
    # The residual leaves before the norm in a pre-norm layer, and after it in a post-norm one.
    before, after = (grad, None) if settings.options.pre_layer_norm else (None, grad)
    normed_grad = steps.product(inner_grad, w.inter_w, onto=after)
    grad = stage.norm(
        ("attn_nw", "attn_nb"), kept.middle, kept.middle_statistics, normed_grad, before
    )

    branch_grad = stage.dropout(key_of(kept.keys, AFTER_ATTENTION), grad)
    stage.bias("attn_ob", branch_grad)
    stage.matrix("attn_ow", branch_grad, kept.context)
    return grad, steps.product(branch_grad, w.attn_ow), stage.grads


def to_input(
    steps: Steps, grad: Value, packed_grad: Value, kept: Kept, w: Weights, settings: Settings
) -> tuple[Value, Weights]:
    """Returns the gradient of the layer's input."""
    stage, operand = _Stage(steps, w, settings), kept.qkv_operand
    stage.bias("attn_qkvb", packed_grad)
    if operand is None and settings.trained.attn_qkvw:
        operand = stage.normed(kept.outer, w.norm_w, w.norm_b)
    stage.matrix("attn_qkvw", packed_grad, operand)
    if not settings.options.pre_layer_norm:
        return steps.product(packed_grad, w.attn_qkvw, onto=grad), stage.grads
    normed_grad = steps.product(packed_grad, w.attn_qkvw)
    grad = stage.norm(("norm_w", "norm_b"), kept.outer, kept.outer_statistics, normed_grad, grad)
    return grad, stage.grads


def merged(earlier: Weights, later: Weights) -> list[Value]:
    """Returns the gradients that either stage has found."""
    return [b if a is None else a for a, b in zip(earlier, later, strict=True)]
