"""Makes a planner into an op that torch can differentiate, trace and compile.

An eager call on plain tensors goes round torch's dispatcher: see python/native/plans/router.h.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from opkiln import _placement
from opkiln._core import checks, planning, routing
from opkiln._core.autograd_node import Node
from opkiln._core.plan import Caller, Plan
from opkiln._core.tensor_spec import AnyTensor

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("opkiln", "DEF")

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# While a function of ops is being planned, the ops that it calls add their steps to this plan.
_open_plan: contextvars.ContextVar[Plan | None] = contextvars.ContextVar("plan", default=None)


class _Context:
    """Stands in for autograd's context in an eager call. Its tensors may be specs."""

    # The attributes that an op sets for itself are then all that `vars` has.
    __slots__ = "__dict__", "needs_input_grad", "non_differentiable", "saved_tensors"

    def __init__(self, saved: tuple[Any, ...] = (), needs: tuple[bool, ...] = ()) -> None:
        self.saved_tensors, self.needs_input_grad = saved, needs
        self.non_differentiable: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """An eager node never makes zeros. It skips `backward` if no output has a gradient."""


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    count = sum(each is None or isinstance(each, AnyTensor) for each in inputs)
    ctx.save_for_backward(*inputs[:count])
    ctx.options = inputs[count:]


def _like_first(first: torch.Tensor, *_: object) -> torch.Tensor:
    return checks.new_like(first)


def _as_planner(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` computes with opkiln's ops alone, so it can run on specs."""

    def planner(plan: Plan, *arguments: Any) -> Any:
        token = _open_plan.set(plan)
        try:
            return function(*arguments)
        finally:
            _open_plan.reset(token)

    return planner


def _with_node(
    name: str,
    planner: Callable[..., Any],
    backward: Callable[..., Any],
    setup_context: Callable[..., None],
) -> Callable[..., Any]:
    """Returns a planner that also records the call for autograd, if its plan needs that."""

    def run_backward(saved: Any, options: Any, needs: tuple[bool, ...], *grads: Any) -> Any:
        ctx = _Context(saved, needs)
        for name, value in options:
            setattr(ctx, name, value)
        return backward(ctx, *grads)

    node = Node(name, _as_planner(run_backward), run_backward)

    @functools.wraps(planner)  # Errors then name the planner's arguments.
    def recording(plan: Plan, *arguments: Any) -> Any:
        result = planner(plan, *arguments)
        if plan.needs_node:
            setup_context(ctx := _Context(), arguments, result)
            outputs = result if isinstance(result, tuple) else (result,)
            outputs = tuple(None if each in ctx.non_differentiable else each for each in outputs)
            node.record(plan, arguments, outputs, ctx.saved_tensors, tuple(vars(ctx).items()))
        return result

    return recording


def _dispatch(op: Callable[..., Any], planner: Callable[..., Any], *arguments: Any) -> Any:
    if (plan := _open_plan.get()) is not None:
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


def _without_gradients(name: str, planner: Callable[..., Any], plan: Plan, *arguments: Any) -> Any:
    if plan.needs_node:
        raise RuntimeError(f"{name} works in place and has no derivative; call it under no_grad().")
    return planner(plan, *arguments)


def define(
    schema: str,
    planner: Callable[..., Any],
    fake: Callable[..., Any] = _like_first,
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] = _save_arguments,
) -> Callable[..., Any]:
    """Registers `torch.ops.opkiln.<name>`, and returns a quicker function that does the same.

    Args:
        schema: In torch's notation, with no keyword-only argument. An op that writes to a
            `Tensor(a!)` has no backward pass.
        planner: Serves every device: see planning.py.
        fake: Only allocates results of the right shapes and dtypes, for the compiler. By default,
            there is one result, like the first argument.
        backward: As for an autograd.Function. If it computes with opkiln's ops alone, an eager call
            runs it only once, on specs, and those ops become one plan.
        setup_context: Likewise. By default, the tensors, which must come first, are saved, and the
            other arguments are `ctx.options`.
    """
    if backward is None:
        backward, setup_context = refuse_gradient, lambda ctx, inputs, output: None
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, planning.planned(planner, Caller.DISPATCHER), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, functools.partial(_on_meta, fake), "Meta")
    op = getattr(torch.ops.opkiln, name).default
    if op._schema.is_mutable:
        planner = functools.wraps(planner)(functools.partial(_without_gradients, name, planner))
    else:
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)
        planner = _with_node(name, planner, backward, setup_context)
    eager, recorded = (planning.planned(planner, by) for by in (Caller.EAGER, Caller.AUTOGRAD))
    route = routing.router(eager, recorded, functools.partial(_dispatch, op, planner))

    def call(*arguments: Any) -> Any:
        return op(*arguments) if is_dynamo_compiling() else route(*arguments)

    return call


def planned_whole(function: Function) -> Function:
    """Decorates a function that checks its arguments and calls an op, so that both are one plan.

    The function itself runs whenever it must: under autocast and torch's modes, to raise an error,
    or to do what a spec cannot, such as a conversion. Pass the arguments by position.
    """
    planner = _as_planner(function)
    eager, recorded = (
        planning.planned(planner, by, function) for by in (Caller.EAGER, Caller.AUTOGRAD)
    )
    route = routing.router(eager, recorded, function, _is_any_autocast_enabled)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return function(*arguments) if is_dynamo_compiling() else route(*arguments)

    return cast(Function, call)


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


def is_on_gpu(tensor: torch.Tensor) -> bool:
    """The compiler's tensors have no memory, so it can go only by their device."""
    if torch.compiler.is_compiling():
        return tensor.device.type == "cuda"
    return _placement.placement(tensor) is not None


def is_widened_by_autocast(tensor: torch.Tensor) -> bool:
    """Under autocast, torch's norms and softmax take and give float32 on a GPU, and only there."""
    if not (is_dynamo_compiling() or _is_any_autocast_enabled()):
        return False
    is_narrow = tensor.dtype != torch.float32
    return is_on_gpu(tensor) and is_narrow and torch.is_autocast_enabled(tensor.device.type)
