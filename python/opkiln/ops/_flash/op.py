"""Registers attention's forward and backward passes as `torch.ops.opkiln` ops, with autograd."""

from typing import Any

import torch
from torch import Tensor

from opkiln._core import custom_op
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import Shape, TensorSpec
from opkiln.ops._flash import passes
from opkiln.ops._flash.args import SCHEMA, TENSORS, Call

_FIELDS = len(Call._fields)
_MASK, _SINKS = Call._fields.index("mask"), Call._fields.index("sinks")


def _new(plan: Plan, call: Call, shape: Shape) -> TensorSpec:
    return plan.new_strided(shape, call.strides_for(shape), call.query.dtype)


def _new_fake(call: Call, shape: Shape) -> Tensor:
    query: Tensor = call.query
    if call.stores_heads_first or not call.has_heads_first:
        return query.new_empty(shape)
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=query.dtype, device=query.device)


def _forward(plan: Plan, *arguments: Any) -> tuple[TensorSpec | None, ...]:
    call = Call(*arguments)
    plan.rename(**call.tensors)
    args, output = call.for_kernels(), _new(plan, call, call.output_shape)
    lse = plan.new(call.lse_shape, torch.float32) if call.wants_lse else None
    statistics = plan.new(call.statistics_shape, torch.float32) if plan.needs_backward else None
    passes.forward(plan, args, call.rows_first(output), lse, statistics)
    return output, lse or plan.absent(torch.float32), statistics


def _fake(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    (call := Call(*arguments)).check()
    return (
        _new_fake(call, call.output_shape),
        call.query.new_empty(call.lse_shape if call.wants_lse else 0, dtype=torch.float32),
        call.query.new_empty(call.statistics_shape, dtype=torch.float32),
    )


def _gradients(plan: Plan, *arguments: Any) -> tuple[TensorSpec | None, ...]:
    call = Call(*arguments[:_FIELDS])
    output, statistics, output_grad, wants_mask, wants_sinks = arguments[_FIELDS:]
    plan.rename(**call.tensors, output=output, lse=statistics, output_grad=output_grad)
    args = call.for_kernels()
    call.check_saved(output, statistics, output_grad)
    is_additive = call.mask is not None and call.mask.is_floating_point()
    if (wants_mask and not is_additive) or (wants_sinks and call.sinks is None):
        raise ValueError("Only a float mask and sinks that are given can have gradients.")
    grads = [_new(plan, call, each.shape) for each in call[:3]]
    mask_grad, sink_grad = passes.backward(
        plan,
        args,
        (call.rows_first(output), statistics),
        call.rows_first(output_grad),
        [*map(call.rows_first, grads)],
        (wants_mask, wants_sinks),
    )
    if mask_grad and call.mask.dim() < 4:
        mask_grad = plan.dense(mask_grad).view(*call.mask.shape)
    return *grads, *(each or plan.absent(torch.float32) for each in (mask_grad, sink_grad))


def _fake_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    (call := Call(*arguments[:_FIELDS])).check()
    call.check_saved(*arguments[_FIELDS:-2])
    return (
        *(_new_fake(call, each.shape) for each in call[:3]),
        *(
            like.new_empty(like.shape) if wants else call.query.new_empty(0, dtype=torch.float32)
            for like, wants in zip((call.mask, call.sinks), arguments[-2:], strict=True)
        ),
    )


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.save_for_backward(*inputs[:TENSORS], output[0], output[2])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[TENSORS:]


def _backward(ctx: Any, output_grad: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * _FIELDS
    if output_grad is not None:
        saved, is_needed = ctx.saved_tensors, ctx.needs_input_grad
        given = *saved[:TENSORS], *ctx.options, *saved[TENSORS:], output_grad
        results = BACKWARD(*given, is_needed[_MASK], is_needed[_SINKS])
        for index, at in enumerate((0, 1, 2, _MASK, _SINKS)):
            grads[at] = results[index] if is_needed[at] else None
    return tuple(grads)


BACKWARD = custom_op.define(
    f"flash_attention_backward({SCHEMA}, Tensor output, Tensor statistics, Tensor output_grad, "
    "bool wants_mask_grad, bool wants_sink_grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _gradients,
    _fake_gradients,
)
FORWARD = custom_op.define(
    f"flash_attention({SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake,
    _backward,
    _setup_context,
)
