"""Makes two planners into one node of autograd, which runs no Python once both have planned."""

from collections.abc import Callable
from typing import Any

import torch

from opkiln import _native
from opkiln._core import planning, routing
from opkiln._core.plan import Caller


def quick_apply(function: Any) -> Any:
    """Returns an autograd.Function's `apply` for a router, without what only functorch needs."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


def define(
    name: str,
    forward: Callable[..., tuple[Any, tuple[Any, ...], Any]],
    backward: Callable[..., Any] | None,
    traced_backward: Callable[..., Any],
) -> Callable[..., Any]:
    """Returns the node's `apply`, for a router to call when gradients are needed.

    Args:
        name: What a `grad_fn` is called.
        forward: A planner that returns the output, the tensors to save, and any options.
        backward: A planner that takes those tensors, those options, which inputs need gradients,
            and the outputs' gradients, any of which may be None. It returns the inputs' gradients.
        traced_backward: Does the same on real tensors, with ops that torch can see. It runs under
            torch's modes, for a second derivative, and always if `backward` is None.
    """

    def seen_by_the_compiler(ctx: Any, *grads: Any) -> Any:
        return traced_backward(ctx.saved_tensors, ctx.options, ctx.needs_input_grad, *grads)

    planned_forward = _native.forward_pass(planning.planned(forward, Caller.AUTOGRAD))
    passes = {"forward": planned_forward, "backward": seen_by_the_compiler}
    methods = {each: staticmethod(function) for each, function in passes.items()}
    function: Any = type(f"opkiln_{name}", (torch.autograd.Function,), methods)
    if backward is not None:
        route = routing.router(planning.planned(backward), traced_backward, traced_backward)
        # This is what autograd's engine calls. torch's own only looks up `backward`.
        function._backward_cls.apply = _native.backward_pass(route)
    return quick_apply(function)  # type: ignore[no-any-return]
