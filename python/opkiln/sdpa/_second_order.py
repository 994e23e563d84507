"""Keeps the second derivatives that torch's math path has, and opkiln's kernels lack.

A gradient penalty needs them, and nothing shows that until the backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from opkiln.sdpa import _choice
from opkiln.sdpa._call import Call

_REASON = "opkiln's kernels have no second derivatives"


class _Fork(torch.autograd.Function):
    """Passes the gradient on to opkiln's node, unless the backward pass is itself recorded."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, torchs: Callable[..., Any], *call: Any) -> Tensor:
        ctx.save_for_backward(*call[:4])
        ctx.torchs, ctx.options = torchs, call[4:]
        return output.detach()

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        for_options = (None,) * len(ctx.options)
        if not torch.is_grad_enabled():
            return output_grad, None, None, None, None, None, *for_options
        _choice.accepts(_REASON)
        # Views keep the gradients apart where one tensor is given twice, or is made from another.
        tensors = [each if each is None else each.view_as(each) for each in ctx.saved_tensors]
        is_needed = ctx.needs_input_grad[2:6]
        inputs: list[Any] = [each for each, needs in zip(tensors, is_needed, strict=True) if needs]
        with sdpa_kernel(SDPBackend.MATH):
            output = Call(*tensors, *ctx.options).passed_to(ctx.torchs)
        grads = iter(torch.autograd.grad(output, inputs, output_grad, create_graph=True))
        return None, None, *(next(grads) if needs else None for needs in is_needed), *for_options


def with_torchs_derivatives(output: Tensor, call: Call, torchs: Callable[..., Any]) -> Any:
    """The call must have no dropout, as torch could not draw the same again."""
    return _Fork.apply(output, torchs, *call)  # type: ignore[no-untyped-call]
