"""The module that OpenFold imports as `attn_core_inplace_cuda`.

`OPKILN_ENABLE` loads it before torch, so each function imports its work when it is called.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def forward_(scores: "Tensor", rows: int, columns: int) -> None:
    """Overwrites `scores`, which has `rows` rows of `columns`, with the softmax of each row."""
    from opkiln.openfold import _passes

    _passes.forward(scores, rows, columns)


def backward_(
    weights: "Tensor",
    output_grad: "Tensor",
    values: "Tensor",
    rows: int,
    columns: int,
    value_width: int,
) -> None:
    """Overwrites the result of `forward_` with the gradient of the scores.

        weights_grad = output_grad @ values^T
        weights = weights * (weights_grad - sum(weights * weights_grad))

    `weights` is [..., queries, columns], `output_grad` is [..., queries, value_width], and `values`
    is [..., columns, value_width].
    """
    from opkiln.openfold import _passes

    _passes.backward(weights, output_grad, values, rows, columns, value_width)
