"""Registers attention's forward and backward passes as `torch.ops.opkiln` ops, with autograd."""

from typing import Any

import torch
from torch import Tensor

from opkiln._core import custom_op
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._attention import kernels
from opkiln.ops._attention.args import AttentionArgs, check, check_saved
from opkiln.ops._attention.passes import Grads


def _forward(plan: Plan, *arguments: Any) -> tuple[TensorSpec, TensorSpec]:
    check(args := AttentionArgs(*arguments))
    plan.rename(**args.tensors)
    output, statistics = plan.new_like(args.query), plan.new(args.statistics_shape, torch.float32)
    kernels.forward(plan, args, output, statistics)
    return output, statistics


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    args = AttentionArgs(*arguments)
    new = args.query.new_empty
    return new(args.query.shape), new(args.statistics_shape, dtype=torch.float32)


def _gradients(plan: Plan, *arguments: Any) -> tuple[TensorSpec | None, ...]:
    """The biases' gradients are float32, and are not yet summed over what is broadcast."""
    check(args := AttentionArgs(*arguments[:-5]))
    output, statistics, output_grad, wants_mask_grad, wants_pair_grad = arguments[-5:]
    plan.rename(**args.tensors, output=output, statistics=statistics, output_grad=output_grad)
    check_saved(args, output, statistics, output_grad)
    grads = Grads(
        plan.new_like(args.query),
        plan.new_like(args.key),
        plan.new_like(args.value),
        plan.new(args.mask_shape, torch.float32) if wants_mask_grad else None,
        plan.new(args.pair_shape, torch.float32) if wants_pair_grad else None,
    )
    kernels.backward(plan, args, output, statistics, output_grad, grads)
    return tuple(each or plan.absent(torch.float32) for each in grads)


def _fake_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    args, are_wanted = AttentionArgs(*arguments[:-5]), arguments[-2:]
    shapes = zip((args.mask_shape, args.pair_shape), are_wanted, strict=True)
    return (
        *(each.new_empty(each.shape) for each in args[:3]),
        *(
            args.query.new_empty(shape if is_wanted else 0, dtype=torch.float32)
            for shape, is_wanted in shapes
        ),
    )


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[6:]


def _backward(ctx: Any, output_grad: Tensor | None, _: object) -> tuple[Tensor | None, ...]:
    """Autograd sums the biases' gradients to their shapes, and only then rounds them."""
    if output_grad is None:
        return (None,) * len(AttentionArgs._fields)
    saved, is_needed = ctx.saved_tensors, ctx.needs_input_grad
    grads = BACKWARD(*saved[:6], *ctx.options, *saved[6:], output_grad, *is_needed[3:5])
    return *(grad if is_needed[i] else None for i, grad in enumerate(grads)), None, None, None


_ARGS_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask_bias, Tensor? pair_bias, Tensor? layout, "
    "int block_size, float scale"
)
BACKWARD = custom_op.define(
    f"attention_backward({_ARGS_SCHEMA}, Tensor output, Tensor statistics, Tensor output_grad, "
    "bool wants_mask_grad, bool wants_pair_grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _gradients,
    _fake_gradients,
)
FORWARD = custom_op.define(
    f"attention({_ARGS_SCHEMA}) -> (Tensor, Tensor)",
    _forward,
    _fake,
    _backward,
    _setup_context,
)
