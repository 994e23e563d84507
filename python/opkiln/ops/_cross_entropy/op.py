"""Registers cross-entropy's two passes as `torch.ops.opkiln` ops, with autograd."""

from typing import Any

import torch
from torch import Tensor

from opkiln._core import checks, custom_op
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._cross_entropy import kernels
from opkiln.ops._cross_entropy.objective import REDUCTIONS, SCHEMA, Objective


def _readable(plan: Plan, input: TensorSpec, *arguments: Any) -> tuple[TensorSpec, Objective]:
    rows, classes = input.shape
    checks.check("input", input)
    (objective := Objective(*arguments)).check_rows(rows, classes)
    plan.rename(target=objective.target, weight=objective.weight)
    return plan.as_rows(input, classes), kernels.readable(plan, objective, classes)


def _forward(plan: Plan, input: TensorSpec, *arguments: Any) -> tuple[TensorSpec | None, ...]:
    *of_objective, reduction = arguments
    checks.check_choice("reduction", reduction, REDUCTIONS)
    logits, objective = _readable(plan, input, *of_objective)
    terms = plan.new((2, logits.size(0)), torch.float32)
    statistics = plan.new((logits.size(0), 2), torch.float32) if plan.needs_backward else None
    if logits.size(0):
        kernels.score(plan, logits, objective, terms, statistics)
    return *kernels.reduced(plan, terms, reduction), statistics


def fake_loss(input: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """Allocates the loss and the divisor."""
    loss = input.new_empty(input.shape[:1] if reduction == "none" else (), dtype=torch.float32)
    return loss, loss.new_empty(() if reduction == "mean" else 0)


def _fake(input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    statistics = input.new_empty((input.size(0), 2), dtype=torch.float32)
    return *fake_loss(input, arguments[-1]), statistics


def _gradient(plan: Plan, input: TensorSpec, *arguments: Any) -> TensorSpec:
    *of_objective, statistics, loss_grad, divisor = arguments
    logits, objective = _readable(plan, input, *of_objective)
    rows, grad = logits.size(0), plan.new_like(input)
    checks.check_shape("statistics", statistics, (rows, 2), "as the forward pass saves them")
    checks.check_shape("loss_grad", loss_grad, (rows,)[: loss_grad.dim()], "like the loss")
    if rows:
        upstream = kernels.Upstream(loss_grad, divisor)
        kernels.differentiate(plan, logits, objective, statistics, upstream, grad)
    return grad


def refuse_constants(needs_grad: Any) -> None:
    """Takes whether the target and the classes' weights need gradients."""
    if needs_grad[0] or needs_grad[1]:
        raise NotImplementedError(
            "Cross-entropy has no gradients for target and weight; detach them, or use torch's op."
        )


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    _, divisor, statistics = output
    ctx.save_for_backward(*inputs[:3], statistics, divisor if inputs[-1] == "mean" else None)
    ctx.options = inputs[3:-1]
    ctx.mark_non_differentiable(divisor, statistics)


def _backward(ctx: Any, loss_grad: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    refuse_constants(ctx.needs_input_grad[1:3])
    *inputs, statistics, divisor = ctx.saved_tensors
    return _BACKWARD(*inputs, *ctx.options, statistics, loss_grad, divisor), *[None] * 7


FORWARD = custom_op.define(
    f"cross_entropy(Tensor input, {SCHEMA}, str reduction) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake,
    _backward,
    _setup_context,
)
_BACKWARD = custom_op.define(
    f"cross_entropy_backward(Tensor input, {SCHEMA}, Tensor statistics, Tensor loss_grad, "
    "Tensor? divisor) -> Tensor",
    _gradient,
)
