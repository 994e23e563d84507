"""Makes a planner into an op that torch can differentiate, trace and compile.

An eager call on plain tensors goes round torch's dispatcher: see python/native/plans/router.h.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from opkiln import _native, _placement
from opkiln._core import planning
from opkiln._core.plan import Caller

PLAIN_TYPES = frozenset([torch.Tensor, torch.nn.Parameter])

_LIBRARY = torch.library.Library("opkiln", "DEF")

_MODES = (
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
)
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def in_dispatch_mode() -> bool:
    """Whether some mode of torch's, other than its compiler, must see every op."""
    count_modes, is_transforming, is_tracing = _MODES
    return count_modes() > 0 or forward_ad._current_level >= 0 or is_transforming() or is_tracing()


def router(
    direct: Callable[..., Any], differentiable: Callable[..., Any], dispatched: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns a function that passes its arguments on to whichever of the three suits them."""
    ways = direct, differentiable, dispatched
    return _native.router(planning.ENVIRONMENT, _MODES, forward_ad, *ways)


_is_unobserved = router(lambda *_: True, lambda *_: False, lambda *_: False)


def is_unobserved(*tensors: torch.Tensor | None) -> bool:
    """Whether no part of torch needs to see a call on these tensors."""
    return not is_dynamo_compiling() and bool(_is_unobserved(*tensors))


def _dispatch(op: Callable[..., Any], *arguments: Any) -> Any:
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


def quick_apply(function: Any) -> Any:
    """Returns an autograd.Function's `apply` for a router, without what only functorch needs."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


def _with_autograd(
    name: str, run: Callable[..., Any], backward: Callable[..., Any], setup: Callable[..., None]
) -> Any:
    def forward(ctx: Any, *arguments: Any) -> Any:
        setup(ctx, arguments, output := run(*arguments))
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return quick_apply(type(f"opkiln_{name}", (torch.autograd.Function,), methods))


def define(
    schema: str,
    planner: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] = refuse_gradient,
    setup_context: Callable[..., None] = lambda ctx, inputs, output: None,
) -> Callable[..., Any]:
    """Registers `torch.ops.opkiln.<name>`, and returns a quicker function that does the same.

    Args:
        schema: In torch's notation. An op that writes to a `Tensor(a!)` has no backward pass.
        planner: Serves every device: see planning.py.
        fake: Only allocates results of the right shapes and dtypes, for the compiler.
        backward: As for an autograd.Function.
        setup_context: Likewise.
    """
    name = schema.partition("(")[0]
    eager, recorded, dispatched = (planning.planned(planner, caller) for caller in Caller)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, dispatched, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, functools.partial(_on_meta, fake), "Meta")
    op = getattr(torch.ops.opkiln, name).default
    if op._schema.is_mutable:
        differentiable: Any = functools.partial(_refuse_mutation, name)
    else:
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)
        differentiable = _with_autograd(name, recorded, backward, setup_context)
    route = router(eager, differentiable, functools.partial(_dispatch, op))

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
