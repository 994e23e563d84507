"""Linear layers that share an input, such as those of the queries, keys and values.

Autograd would write a gradient of the input for each layer, and read them all again to add them.
Here each product adds to the one before it, inside torch's GEMM.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from opkiln._core.custom_op import narrowed_by_autocast
from opkiln.transformers._patch.serving import can_bypass, can_serve, is_recorded_eagerly


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        return tuple(map(functional.linear, [x] * len(weights), weights, biases))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
        matrices = [grad.flatten(0, -2) for grad in grads]
        results: list[Tensor | None] = []
        for at, rows in enumerate(matrices):
            results.append(rows.t() @ x.flatten(0, -2) if needs[1 + 2 * at] else None)
            results.append(rows.sum(0) if needs[2 + 2 * at] else None)
        # The sum comes last, so that the norm's backward pass finds some of it in the L2 cache.
        total = (matrices[0] @ weights[0]).to(weights[0].dtype)  # Autocast may be on here too.
        for rows, weight in zip(matrices[1:], weights[1:], strict=True):
            total.addmm_(rows, weight)
        return total.unflatten(0, grads[0].shape[:-1]), *results


def _is_plain(layer: Any) -> bool:
    return type(layer) is nn.Linear and can_bypass(layer) and can_serve(layer.weight)


def project(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """Returns each layer's output. An adapted, quantized or watched layer is simply called."""
    if not (
        all(map(_is_plain, layers)) and is_recorded_eagerly(x) and can_serve(x) and x.dim() > 1
    ):
        return [layer(x) for layer in layers]
    tensors = [x, *(each for layer in layers for each in (layer.weight, layer.bias))]
    function: Any = _Projections
    outputs: Sequence[Tensor] = function.apply(
        *(each if each is None else narrowed_by_autocast(each) for each in tensors)
    )
    return outputs
