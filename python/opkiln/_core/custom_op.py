"""Makes a planner into an op that torch can differentiate, trace and compile.

An eager call on plain tensors goes round torch's dispatcher: see python/native/plans/router.h.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from opkiln import _placement
from opkiln._core import autograd_node, planning, routing
from opkiln._core.autograd_node import quick_apply as quick_apply
from opkiln._core.plan import Caller, Plan
from opkiln._core.routing import is_unobserved as is_unobserved
from opkiln._core.routing import router as router
from opkiln._core.steps import map_leaves

_LIBRARY = torch.library.Library("opkiln", "DEF")

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# While a `backward` function is being planned, the ops that it calls add their steps to this plan.
_backward_plan: contextvars.ContextVar[Plan | None] = contextvars.ContextVar("plan", default=None)


@dataclasses.dataclass(slots=True)
class _Context:
    """Stands in for autograd's context in an eager call. Its tensors may be specs."""

    saved_tensors: tuple[Any, ...] = ()
    options: Any = None
    needs_input_grad: tuple[bool, ...] = ()
    non_differentiable: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """An eager node never makes zeros. It skips `backward` if no output has a gradient."""


def _eager_node(
    name: str,
    planner: Callable[..., Any],
    backward: Callable[..., Any],
    setup_context: Callable[..., None],
    calls_torch: bool,
) -> Callable[..., Any]:
    def plan_forward(plan: Plan, *arguments: Any) -> tuple[Any, tuple[Any, ...], Any]:
        plan.rename(**dict(zip(planning.parameters_of(planner), arguments, strict=False)))
        setup_context(ctx := _Context(), arguments, output := planner(plan, *arguments))
        # To make a tensor an output of the node takes autograd longer than to allocate it.
        shown = map_leaves(lambda each: None if each in ctx.non_differentiable else each, output)
        return shown, ctx.saved_tensors, ctx.options

    def run_backward(saved: Any, options: Any, needs: tuple[bool, ...], *grads: Any) -> Any:
        if all(each is None for each in grads):
            return (None,) * len(needs)
        return backward(_Context(saved, options, needs), *grads)

    def plan_backward(plan: Plan, saved: Any, options: Any, needs: Any, *grads: Any) -> Any:
        token = _backward_plan.set(plan)
        try:
            return run_backward(saved, options, needs, *grads)
        finally:
            _backward_plan.reset(token)

    planned = None if calls_torch else plan_backward
    return autograd_node.define(name, plan_forward, planned, run_backward)


def _dispatch(op: Callable[..., Any], planner: Callable[..., Any], *arguments: Any) -> Any:
    if (plan := _backward_plan.get()) is not None:
        return planner(plan, *arguments)
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    if any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        # The dispatcher would drop the tangent in silence.
        raise NotImplementedError("opkiln.ops has no forward-mode derivatives; use torch's op.")
    return op(*arguments)


def _on_meta(fake: Callable[..., Any], *arguments: Any) -> Any:
    """Runs `fake` unless meta and real tensors are mixed, which would return unset memory."""
    devices = {each.device.type for each in arguments if isinstance(each, torch.Tensor)}
    if len(devices) > 1:
        raise ValueError(
            f"The tensors must be on one device, but are on {' and '.join(sorted(devices))}; has "
            "a parameter not been loaded?"
        )
    return fake(*arguments)


def refuse_gradient(context: object, *grads: object) -> NoReturn:
    raise NotImplementedError("opkiln.ops has first derivatives only; use torch's op for more.")


def _refuse_mutation(name: str, *arguments: object) -> NoReturn:
    raise RuntimeError(f"{name} works in place and has no derivative; call it under no_grad().")


def define(
    schema: str,
    planner: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] = refuse_gradient,
    setup_context: Callable[..., None] = lambda ctx, inputs, output: None,
    *,
    backward_calls_torch: bool = False,
) -> Callable[..., Any]:
    """Registers `torch.ops.opkiln.<name>`, and returns a quicker function that does the same.

    Args:
        schema: In torch's notation. An op that writes to a `Tensor(a!)` has no backward pass.
        planner: Serves every device: see planning.py.
        fake: Only allocates results of the right shapes and dtypes, for the compiler.
        backward: As for an autograd.Function. An eager call runs it once, on specs, and the ops of
            opkiln's that it calls become one plan.
        setup_context: Likewise. What is not a tensor goes into `ctx.options`. For an output that it
            marks as not differentiable, an eager call with gradients returns None.
        backward_calls_torch: Whether `backward` needs real tensors, and so must run at every call.
    """
    name = schema.partition("(")[0]
    eager, dispatched = planning.planned(planner), planning.planned(planner, Caller.DISPATCHER)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, dispatched, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, functools.partial(_on_meta, fake), "Meta")
    op = getattr(torch.ops.opkiln, name).default
    if op._schema.is_mutable:
        differentiable: Any = functools.partial(_refuse_mutation, name)
    else:
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)
        differentiable = _eager_node(name, planner, backward, setup_context, backward_calls_torch)
    route = routing.router(eager, differentiable, functools.partial(_dispatch, op, planner))

    def call(*arguments: Any) -> Any:
        return op(*arguments) if is_dynamo_compiling() else route(*arguments)

    return call


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """Returns None unless autocast is on for the tensor's device."""
    if not (is_dynamo_compiling() or _is_any_autocast_enabled()):
        return None
    kind = tensor.device.type
    is_on = kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def narrowed_by_autocast(tensor: torch.Tensor) -> torch.Tensor:
    """Under autocast, torch's matrix products and attention take the autocast dtype."""
    dtype = autocast_dtype(tensor)
    return tensor if dtype is None else tensor.to(dtype)


def is_widened_by_autocast(tensor: torch.Tensor) -> bool:
    """Under autocast, torch's norms and softmax take and give float32 on a GPU, and only there."""
    if not (is_dynamo_compiling() or _is_any_autocast_enabled()):
        return False
    kind = tensor.device.type
    is_traced = torch.compiler.is_compiling()
    is_on_gpu = kind == "cuda" if is_traced else _placement.placement(tensor) is not None
    return is_on_gpu and tensor.dtype != torch.float32 and torch.is_autocast_enabled(kind)
