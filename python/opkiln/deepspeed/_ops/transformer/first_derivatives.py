"""Runs the layer's own backward pass in Python, and refuses a derivative of it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln._core import custom_op

Grads = Sequence[Tensor | None]

# After a graph break, the compiler would take each function of a node for the user's. Unlike
# `torch.compiler.disable`, this does not import it until it is called.
uncompiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch._disable_dynamo


class _Refusal(torch.autograd.Function):
    """Makes gradients refuse to be differentiated, where they would pass for constants."""

    @staticmethod
    def forward(ctx: Any, grads: Grads, *sources: Tensor) -> Any:
        return tuple(None if each is None else each.detach() for each in grads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        custom_op.refuse_gradient(ctx)


def first_derivatives(gradients: Callable[[], Grads], anchor: Tensor, output_grad: Tensor) -> Any:
    """`anchor` is an empty output of the node, by which a gradient can depend on every input."""
    with torch.no_grad(), contextlib.ExitStack() as stack:
        if custom_op.autocast_dtype(output_grad) is not None:
            # The forward pass has fixed the dtype of each product, and the kernels rely on that.
            stack.enter_context(torch.autocast(output_grad.device.type, enabled=False))
        grads = tuple(gradients())
    if not torch.is_grad_enabled():
        return grads
    return _Refusal.apply(grads, anchor, output_grad)  # type: ignore[no-untyped-call]
