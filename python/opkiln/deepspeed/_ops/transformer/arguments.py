"""What one call of the layer is given."""

from typing import Any, NamedTuple

import torch

from opkiln._core import checks
from opkiln._core.tensor_spec import AnyTensor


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
    """Something for each parameter, under the names that DeepSpeedTransformerLayer gives them."""

    attn_qkvw: Any = None
    attn_qkvb: Any = None
    attn_ow: Any = None
    attn_ob: Any = None
    attn_nw: Any = None  # The norm between the attention and the MLP.
    attn_nb: Any = None
    inter_w: Any = None
    inter_b: Any = None
    output_w: Any = None
    output_b: Any = None
    norm_w: Any = None  # The norm that starts a pre-norm layer, or ends a post-norm one.
    norm_b: Any = None


class Settings(NamedTuple):
    """All that decides a call's work, other than its tensors."""

    options: Options  # Its ratios are those that this call drops.
    dtype: torch.dtype  # That of the matrix products, which autocast makes narrower than the input.
    has_own_attention: bool  # If it has not, the attention is torch's.
    is_mask_trained: bool
    trained: Weights  # Whether the layer's own backward pass finds each gradient.


def _check_matrix(name: str, matrix: AnyTensor) -> None:
    """It may be sparse, as only torch's products read it."""
    if not isinstance(matrix, torch.Tensor) or matrix.layout is torch.strided:
        checks.check(name, matrix)
    if matrix.dim() != 2:
        raise ValueError(
            f"{name} must be a matrix, not {tuple(matrix.shape)}; if ZeRO-3 has partitioned it, "
            "call the layer through its engine."
        )


def check(input: AnyTensor, weights: Weights, heads: int, eps: float, is_autocast: bool) -> None:
    checks.check("hidden_states", input)
    for name in ("attn_ow", "inter_w", "attn_qkvw", "output_w"):
        _check_matrix(name, getattr(weights, name))
    # Once heads have been pruned, the attention is narrower than the layer.
    (width, context), inner = weights.attn_ow.shape, weights.inter_w.size(0)
    if heads < 1 or context % heads:
        raise ValueError(f"heads must divide the {context} columns of attn_ow, and is {heads}.")
    if input.dim() != 3 or input.size(2) != width:
        raise ValueError(
            f"hidden_states must be [batch, tokens, {width}], not {tuple(input.shape)}."
        )
    shapes = {
        "attn_qkvw": (3 * context, width),
        "attn_qkvb": (3 * context,),
        "attn_ow": (width, context),
        "inter_w": (inner, width),
        "inter_b": (inner,),
        "output_w": (width, inner),
    }
    for name, weight in zip(Weights._fields, weights, strict=True):
        shape, why = shapes.get(name, (width,)), "to suit attn_ow and inter_w"
        if len(shape) == 1:
            checks.check_shape(name, weight, shape, why)
        elif weight.shape != shape:
            raise ValueError(
                f"{name} must have the shape {shape}, {why}, not {tuple(weight.shape)}."
            )
        elif weight.dtype != input.dtype and not is_autocast:
            raise TypeError(
                f"hidden_states must be {weight.dtype} like {name}, not {input.dtype}; convert "
                "it, or use torch.autocast."
            )
    if not 0 <= eps < 1e38:
        raise ValueError(f"layer_norm_eps must be a finite number that is not negative, not {eps}.")
