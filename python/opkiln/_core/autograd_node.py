"""A node of autograd that a plan records, and whose backward pass is a plan too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opkiln import _native
from opkiln._core import planning, routing
from opkiln._core.plan import Plan
from opkiln._core.steps import Returned
from opkiln._core.tensor_spec import TensorSpec


def quick_apply(function: Any) -> Any:
    """Returns an autograd.Function's `apply` for a router, without what only functorch needs."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


def _tensors_among(values: Sequence[object]) -> str:
    return "".join("T" if isinstance(each, TensorSpec | Returned) else "-" for each in values)


# The next two use no iterators, which the compiler of torch 2.4 could not follow.
def _spread(values: Sequence[Any], places: str, filler: object) -> tuple[Any, ...]:
    return tuple(
        [
            values[places[:at].count("T")] if places[at] == "T" else filler
            for at in range(len(places))
        ]
    )


def _with_all_arguments(
    backward: Callable[..., Any], saved: Any, record: Any, needs: Sequence[bool], *grads: Any
) -> tuple[Any, ...]:
    """Autograd spends time on each input and output, so it is told only of the tensors."""
    if not [each for each in grads if each is not None]:
        return (None,) * len(needs)
    inputs, outputs, options = record
    needs, grads = _spread(needs[1:], inputs, False), _spread(grads, outputs, None)
    results = backward(saved, options, needs, *grads)
    results = results if isinstance(results, tuple) else (results,)
    return None, *[results[at] for at in range(len(inputs)) if inputs[at] == "T"]


class Node:
    def __init__(
        self, name: str, backward: Callable[..., Any], traced_backward: Callable[..., Any]
    ) -> None:
        """Defines the node. Do so once, at a module's top level.

        Args:
            name: What a `grad_fn` is called.
            backward: A planner that takes the saved tensors, the options, which inputs need
                gradients, and the outputs' gradients, of which all but one may be None. It returns
                a gradient or None for each input.
            traced_backward: Does the same on real tensors, with ops that torch can see. It runs
                under torch's modes, for a second derivative, and where `backward` cannot plan.
        """
        traced = functools.partial(_with_all_arguments, traced_backward)

        def in_python(ctx: Any, *grads: Any) -> Any:
            saved, needs = ctx.saved_tensors, ctx.needs_input_grad
            return _with_all_arguments(traced_backward, saved, ctx.options, needs, *grads)

        methods = {
            "forward": staticmethod(_native.forward_pass),
            "backward": staticmethod(in_python),
        }
        function: Any = type(f"opkiln_{name}", (torch.autograd.Function,), methods)
        self._apply = quick_apply(function)

        def planner(plan: Plan, saved: Any, *others: Any) -> Any:
            return _with_all_arguments(functools.partial(backward, plan), saved, *others)

        # Autograd's engine calls this. Only torch's compiler goes on to `backward`.
        route = routing.router(planning.planned(planner, otherwise=traced), traced, traced)
        function._backward_cls.apply = _native.backward_pass(route)

    def record(
        self,
        plan: Plan,
        inputs: Sequence[object],
        outputs: Sequence[TensorSpec | Returned | None],
        saved: Sequence[TensorSpec | None],
        options: object = None,
    ) -> None:
        """Ends a plan by making its outputs, which are new tensors, depend on its inputs.

        None stands for an output that has no gradient.
        """
        sources = [each for each in inputs if isinstance(each, TensorSpec)]
        results = tuple(each for each in outputs if each is not None)
        if any(each.is_view or each.base.address is None for each in sources):
            raise TypeError("Autograd has not seen a plan's steps, so a node takes its arguments.")
        specs = [each for each in results if isinstance(each, TensorSpec)]
        if any(each.is_view or each.base.address is not None for each in specs):
            raise TypeError("An op with gradients must return new tensors, and no views.")
        record = _tensors_among(inputs), _tensors_among(outputs), options
        plan.end_with_autograd(self._apply, (results, tuple(saved), record), *sources)
