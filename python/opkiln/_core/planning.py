"""Turns a planner into a function that native code runs.

A planner is a function `(plan, *arguments)`. It gets a `TensorSpec` for each tensor, a `Symbol` for
each integer and a `Real` for each float. It checks them, adds steps to the plan, and returns what
the call should return. It runs once for each signature, so it must depend on nothing but its
arguments. Those may be tensors, None, numbers, strings, dtypes, and tuples or lists of them.
"""

import functools
import inspect
import numbers
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast, overload

import torch
from torch.compiler import is_dynamo_compiling

from opkiln import _native, _placement
from opkiln._core import scalars, tensor_reader
from opkiln._core.plan import Argument, Caller, Plan
from opkiln._core.reals import Real
from opkiln._core.steps import Steps, map_leaves
from opkiln._core.symbols import Program, Symbol
from opkiln._core.tensor_spec import Base, TensorSpec, contiguous_strides

Function = TypeVar("Function", bound=Callable[..., Any])

# Sizes do not count towards this, so a program needs a few plans for each function. Beyond it, the
# plan that has gone unused the longest is dropped.
MOST_PLANS = 128

ENVIRONMENT = _native.Environment(tensor_reader.READER, _placement, torch)
_caches: list[_native.PlanCache] = []


class _Signature:
    """A call's arguments as its planner sees them. python/native/plans/signature.h read them."""

    def __init__(
        self, arguments: list[Any], sizes: list[int], addresses: list[int], read: list[Any]
    ) -> None:
        program, self._read = Program(len(sizes), len(addresses)), set(map(id, read))
        inputs: list[Any] = [Symbol(program, *each) for each in enumerate(sizes + addresses)]
        self._numbers, self._addresses = iter(inputs[: len(sizes)]), iter(inputs[len(sizes) :])
        self.tensors: dict[TensorSpec, torch.Tensor] = {}
        self.arguments = map_leaves(self._describe, arguments)
        self.steps = Steps(program, len(self.tensors))

    def _describe(self, value: Any) -> Any:
        if id(value) not in self._read:
            return value
        if not isinstance(value, torch.Tensor):
            is_float = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
            return Real(next(self._numbers)) if is_float else next(self._numbers)
        rank, is_contiguous, is_lazy = (next(self._numbers).example for _ in range(3))
        base = Base(len(self.tensors), next(self._addresses), next(self._numbers))
        shape, strides = (tuple([next(self._numbers) for _ in range(rank)]) for _ in range(2))
        # A dimension of size 1 may have any stride, which should not cost a plan or a copy.
        strides = contiguous_strides(shape) if is_contiguous else strides
        spec = TensorSpec(
            base, value.dtype, shape, strides, 0, bool(is_lazy), False, bool(is_contiguous)
        )
        self.tensors[spec] = value
        return spec

    def named(self, name: str, value: Any) -> Iterator[Argument]:
        if isinstance(value, TensorSpec):
            place = _placement.placement(tensor := self.tensors[value])
            yield Argument(name, value, tensor.device, place and place.device)
        elif isinstance(value, tuple | list):
            fields = getattr(value, "_fields", None) or [name] * len(value)
            for field, item in zip(fields, value, strict=True):
                yield from self.named(field, item)


def _conversions(
    planner: Callable[..., Any], arguments: list[Any]
) -> dict[int, Callable[..., Any]]:
    """Returns, by position, how to convert each argument that only stands for a number."""
    parameters = list(inspect.signature(planner).parameters.values())[1:]
    found: dict[int, Callable[..., Any]] = {}
    for at, value in enumerate(arguments):
        parameter = parameters[min(at, len(parameters) - 1)]  # The last may be variadic.
        if parameter.annotation is int and not isinstance(value, Symbol | int):
            found[at] = functools.partial(scalars.integer, parameter.name)
        elif parameter.annotation is float and not isinstance(value, Symbol | Real | int):
            found[at] = functools.partial(scalars.real, parameter.name)
        elif parameter.annotation is bool and not isinstance(value, Symbol | int):
            found[at] = bool
    return found


def _bound(planner: Callable[..., Any], arguments: Any, keywords: Any) -> inspect.BoundArguments:
    """The plan's place is filled with None."""
    try:
        return inspect.signature(planner).bind(None, *arguments, **keywords)
    except TypeError as error:
        raise TypeError(f"{getattr(planner, '__name__', planner)}(): {error}.") from None


def _make_plan(planner: Callable[..., Any], caller: Caller, signature: _Signature) -> _native.Plan:
    _, *named = _bound(planner, signature.arguments, {}).arguments.items()
    arguments = [each for name, value in named for each in signature.named(name, value)]
    plan = Plan(signature.steps, arguments, caller)
    result = planner(plan, *signature.arguments)
    _ = plan.gpu  # This checks the devices, even for a planner that has not asked for them.
    return signature.steps.finish(result)


def _make_check(function: Callable[..., Any], signature: _Signature) -> _native.Plan:
    return signature.steps.finish(function(*signature.arguments))


def _cached(
    make: Callable[[_Signature], _native.Plan],
    otherwise: Callable[..., Any] | None,
    needs_placement: bool,
) -> Callable[..., Any]:
    def make_or_defer(*call: Any) -> _native.Plan:
        signature = _Signature(*call)
        try:
            return make(signature)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            # On the real arguments, `otherwise` raises the same error, or else does what a plan
            # cannot, such as converting a tensor where autograd sees it.
            if otherwise is None:
                raise
            return signature.steps.defer()

    def uncompiled(*call: Any) -> Any:
        # After a graph break, the compiler would take each function of a planner for the user's.
        # Importing it takes a second, so this does not unless someone has.
        is_imported = "torch._dynamo" in sys.modules
        return (torch.compiler.disable(make_or_defer) if is_imported else make_or_defer)(*call)

    _caches.append(
        _native.PlanCache(ENVIRONMENT, uncompiled, otherwise, needs_placement, MOST_PLANS)
    )
    return _caches[-1].as_function()


@overload
def planned(planner: Callable[..., TensorSpec]) -> Callable[..., torch.Tensor]: ...
@overload
def planned(planner: Callable[..., list[TensorSpec]]) -> Callable[..., list[torch.Tensor]]: ...
@overload
def planned(
    planner: Callable[..., Any], caller: Caller = ..., otherwise: Callable[..., Any] | None = ...
) -> Callable[..., Any]: ...
def planned(
    planner: Callable[..., Any],
    caller: Caller = Caller.EAGER,
    otherwise: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Returns a function that takes the planner's arguments by position, and runs their plan.

    Autograd and the dispatcher see nothing of it; `custom_op.define` is for an op that they must.
    Its plans last for good, so call this once, at a module's top level. A call that cannot be
    planned goes to `otherwise`, if that is given.
    """

    def make(signature: _Signature) -> _native.Plan:
        steps, arguments = signature.steps, signature.arguments
        if not (conversions := _conversions(planner, arguments)):
            return _make_plan(planner, caller, signature)
        for at, convert in conversions.items():  # A tensor of one element is such an argument.
            arguments[at] = steps.call(convert, arguments[at])
        return steps.finish(steps.call(function, *arguments))

    function = _cached(make, otherwise, True)
    return function


def planned_with_keywords(planner: Callable[..., Any]) -> Callable[..., Any]:
    """Like `planned`, but the function has the signature of the planner, less its plan.

    Its attribute `by_position` does the same without entering Python, and takes no keywords.
    """
    whole, by_position = inspect.signature(planner), planned(planner)
    signature = whole.replace(parameters=list(whole.parameters.values())[1:])

    @functools.wraps(planner)
    def function(*arguments: Any, **keywords: Any) -> Any:
        return by_position(*_bound(planner, arguments, keywords).args[1:])

    vars(function).update(by_position=by_position, __signature__=signature)
    return function


def checked_once(function: Function) -> Function:
    """Decorates a function that checks its arguments, so that it runs once for each signature.

    It may return anything that it can compute from their shapes, dtypes and options. The compiler,
    and tensors of a subclass, get the function itself. Pass the arguments by position.
    """
    cached = _cached(functools.partial(_make_check, function), function, False)

    @functools.wraps(function)
    def check(*arguments: Any) -> Any:
        return function(*arguments) if is_dynamo_compiling() else cached(*arguments)

    return cast(Function, check)


def count_plans() -> int:
    return sum(map(len, _caches))


def forget() -> None:
    """Drops every plan, as they hold the kernels of devices that are gone."""
    for cache in _caches:
        cache.clear()
