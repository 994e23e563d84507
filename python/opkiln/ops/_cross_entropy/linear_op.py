"""Registers linear cross-entropy as `torch.ops.opkiln` ops, with autograd.

A loss that is one number has gradients that are known up to one factor, so the forward pass works
them out, and the backward pass only scales them. With a loss for each token, the backward pass
computes the logits again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln._core import checks, custom_op
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import AnyTensor, TensorSpec
from opkiln.ops._cross_entropy import chunks, kernels
from opkiln.ops._cross_entropy.objective import REDUCTIONS, SCHEMA, Objective
from opkiln.ops._cross_entropy.op import fake_loss, refuse_constants


def _headroom(input: AnyTensor, objective: Objective, loss_grad: AnyTensor | None) -> float:
    """Most probabilities are subnormal in float16, and the loss scale has not arrived yet.

    The gradients are stored times this factor, where the logits' are known to be at most about 1.
    """
    is_bounded = loss_grad is None and objective.weight is None and not objective.has_probabilities
    return 256.0 if input.dtype == torch.float16 and is_bounded else 1.0


def _forward(
    plan: Plan,
    input: TensorSpec,
    linear_weight: TensorSpec,
    linear_bias: TensorSpec | None,
    *arguments: Any,
) -> tuple[TensorSpec | None, ...]:
    *of_objective, reduction, loss_grad, wanted, chunk_size = arguments
    (tokens, _), classes = input.shape, linear_weight.size(0)
    checks.check("input", input)
    checks.check_choice("reduction", reduction, REDUCTIONS)
    checks.check_shape("loss_grad", loss_grad, (tokens,), "like the loss")
    (objective := Objective(*of_objective)).check_rows(tokens, classes)
    plan.rename(target=objective.target, weight=objective.weight)
    upstream = kernels.Upstream(loss_grad, None, _headroom(input, objective, loss_grad))
    objective = kernels.readable(plan, objective, classes)
    layer = input, linear_weight, linear_bias
    terms, grads = chunks.sweep(plan, *layer, objective, upstream, wanted, chunk_size)
    loss, divisor = kernels.reduced(plan, terms, reduction)
    return loss, divisor, *(each or plan.absent(torch.float32) for each in grads)


def _fake(input: Tensor, linear_weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    reduction, _, wanted, _ = arguments[-4:]
    shapes = input.shape, linear_weight.shape, linear_weight.shape[:1]
    dtypes = input.dtype if wanted[0] else torch.float32, torch.float32, torch.float32
    grads = [
        input.new_empty(shape if is_wanted else 0, dtype=dtype)
        for shape, dtype, is_wanted in zip(shapes, dtypes, wanted, strict=True)
    ]
    return *fake_loss(input, reduction), *grads


def _rescaled(
    plan: Plan,
    grad: TensorSpec,
    loss_grad: TensorSpec | None,
    divisor: TensorSpec | None,
    factor: float,
    dtype: torch.dtype,
) -> TensorSpec:
    checks.check_shape("loss_grad", loss_grad, (), "like the loss")
    output = plan.new_like(grad, dtype)
    kernels.rescale(plan, grad, kernels.Upstream(loss_grad, divisor, factor), output)
    return output


def _fake_rescaled(grad: Tensor, *arguments: Any) -> Tensor:
    return grad.new_empty(grad.shape, dtype=arguments[-1])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    *layer, target, weight = inputs[:5]
    *options, reduction, _, wanted, ctx.chunk_size = inputs[5:]
    ctx.has_grads = any(wanted) and reduction != "none"
    ctx.options, ctx.dtypes = (
        tuple(options),
        tuple(None if it is None else it.dtype for it in layer),
    )
    ctx.factor = 1 / _headroom(layer[0], Objective(target, weight, *options), None)
    divisor = output[1] if reduction == "mean" else None
    ctx.save_for_backward(divisor, *(output[2:] if ctx.has_grads else inputs[:5]))
    # The saved gradients stay differentiable, so that a second derivative meets an error.
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, loss_grad: Any, _: object, *others: object) -> tuple[Tensor | None, ...]:
    if [each for each in others if each is not None]:
        custom_op.refuse_gradient(ctx)
    if loss_grad is None:
        return (None,) * 13
    refuse_constants(ctx.needs_input_grad[3:5])
    needs: Sequence[bool] = [bool(each) for each in ctx.needs_input_grad[:3]]
    divisor, *grads = ctx.saved_tensors
    factor = ctx.factor
    if not ctx.has_grads:
        of_tokens = loss_grad if loss_grad.dim() else None
        grads = FORWARD(*grads, *ctx.options, "none", of_tokens, needs, ctx.chunk_size)[2:]
        if of_tokens is not None:
            loss_grad, factor = None, 1.0
    results = [
        RESCALE(grads[at], loss_grad, divisor, factor, ctx.dtypes[at]) if needs[at] else None
        for at in range(3)
    ]
    return *results, *[None] * 10


FORWARD = custom_op.define(
    f"linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor? linear_bias, {SCHEMA}, "
    "str reduction, Tensor? loss_grad, bool[] wanted, int chunk_size) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake,
    _backward,
    _setup_context,
)
RESCALE = custom_op.define(
    "linear_cross_entropy_backward(Tensor grad, Tensor? loss_grad, Tensor? divisor, float factor, "
    "ScalarType dtype) -> Tensor",
    _rescaled,
    _fake_rescaled,
)
