"""Self-attention with dropout on a packed projection, as the BERT layer has it. It needs a GPU.

Each row of `packed` has a token's queries, then its keys, then its values. The kernels of
kernels/attention read them in place, and write their gradients in the same layout.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln._core import checks, custom_op
from opkiln._core.dtypes import DTYPES
from opkiln._core.masking import MASKED_SCORE
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import AnyTensor, Shape, TensorSpec
from opkiln.ops import _attention, _dropout


def suits(dtype: torch.dtype, head_size: int) -> bool:
    is_aligned = head_size % checks.ALIGNMENT == 0
    return bool(dtype != torch.float32 and is_aligned and 0 < head_size <= _attention.MAX_HEAD_SIZE)


class SelfAttention(NamedTuple):
    """The arguments of `torch.ops.opkiln.self_attention`, in the order of its schema."""

    packed: Any  # [batch, tokens, 3 * heads * head size]
    mask: Any  # It is None, or is boolean or additive, with the four dimensions of the scores.
    seed: Any  # The key of the dropout's mask.
    heads: int
    dropout: float

    @property
    def context_shape(self) -> Shape:
        batch, tokens, columns = self.packed.shape
        return batch, tokens, columns // 3

    @property
    def statistics_shape(self) -> Shape:
        batch, tokens, _ = self.packed.shape
        return batch, self.heads, 2, tokens

    @property
    def mask_grad_shape(self) -> Shape:
        """Autograd sums a gradient of the keys' mask over whatever sequences share it."""
        (batch, tokens, _), (masks, heads, rows, _) = self.packed.shape, self.mask.shape
        return (batch, heads, 1, tokens) if rows == 1 else (masks, heads, tokens, tokens)

    def split(self, tensor: TensorSpec, parts: int) -> list[TensorSpec]:
        """Views a contiguous tensor as so many tensors with the kernels' axes."""
        batch, tokens, width = self.context_shape
        whole = tensor.view(1, batch, tokens, parts, self.heads, width // self.heads)
        return [whole.select(3, part) for part in range(parts)]

    def check(self, plan: Plan) -> None:
        packed, mask, heads = self.packed, self.mask, self.heads
        if packed.dim() != 3 or heads < 1 or packed.size(2) % (3 * heads):
            raise ValueError(
                f"packed must be [batch, tokens, 3 * {heads} * head size], not {packed.shape}."
            )
        if plan.gpu is None or not suits(packed.dtype, packed.size(2) // (3 * heads)):
            raise ValueError("packed must be on a GPU, with heads of 8, 16 and so on to 128.")
        checks.check("packed", packed, (torch.float16, torch.bfloat16))
        if mask is not None:
            checks.check("mask", mask, (*DTYPES, torch.bool))
            scores = packed.size(0), heads, packed.size(1), packed.size(1)
            if not _attention.fits(mask.shape, scores):
                raise ValueError(
                    f"mask must have four dimensions that broadcast to {scores}, not {mask.shape}."
                )

    def problem(self, plan: Plan) -> _attention.Problem:
        query, key, value = self.split(plan.aligned(plan.dense(self.packed)), 3)
        return _attention.Problem(
            query,
            key,
            value,
            int(query.size(4)) ** -0.5,
            rounds_pair_bias=True,
            lowest_bias=MASKED_SCORE,
            dropout=_dropout.randomness(plan, self.seed, self.dropout) if self.dropout else None,
        ).masked(self.mask)


def attend(plan: Plan, given: SelfAttention, context: TensorSpec) -> TensorSpec:
    """Writes a contiguous `context`, and returns the softmax's statistics."""
    statistics = plan.new(given.statistics_shape, torch.float32)
    if context.numel():
        _attention.forward(plan, given.problem(plan), given.split(context, 1)[0], statistics)
    return statistics


def attend_backward(
    plan: Plan,
    given: SelfAttention,
    context: TensorSpec,
    statistics: TensorSpec,
    context_grad: TensorSpec,
    wants_mask_grad: bool,
    packed_grad: TensorSpec,
) -> TensorSpec | None:
    """Writes a contiguous `packed_grad`. Returns the mask's, which autograd sums to its shape."""
    (output,), (output_grad,) = (given.split(plan.dense(x), 1) for x in (context, context_grad))
    checks.check("context", output, (given.packed.dtype,))
    checks.check("context_grad", output_grad, (given.packed.dtype,))
    checks.check("statistics", statistics, (torch.float32,))
    checks.check_shape("statistics", statistics, given.statistics_shape, "as they were saved")
    mask_grad = plan.new(given.mask_grad_shape, torch.float32) if wants_mask_grad else None
    if not context.numel():
        _attention.zero(plan, mask_grad)
        return mask_grad
    query, key, value = given.split(packed_grad, 3)
    grads, by_head = _attention.Grads(query, key, value), None
    if mask_grad and mask_grad.size(2) != 1:
        grads = grads._replace(pair_bias=mask_grad.unsqueeze(0))
    elif mask_grad:
        by_head = plan.new_like(mask_grad.transpose(0, 1)) if mask_grad.size(1) != 1 else None
        grads = grads._replace(key_bias=by_head or mask_grad)
    _attention.backward(plan, given.problem(plan), output, statistics, output_grad, grads)
    return plan.copy(mask_grad, by_head.transpose(0, 1)) if mask_grad and by_head else mask_grad


def _forward(plan: Plan, *arguments: Any) -> tuple[TensorSpec, TensorSpec]:
    given = SelfAttention(*arguments)
    plan.rename(packed=given.packed, mask=given.mask, seed=given.seed)
    given.check(plan)
    context = plan.new(given.context_shape, given.packed.dtype)
    return context, attend(plan, given, context)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = SelfAttention(*arguments)
    new = given.packed.new_empty
    return new(given.context_shape), new(given.statistics_shape, dtype=torch.float32)


def _gradients(plan: Plan, *arguments: Any) -> tuple[TensorSpec, TensorSpec | None]:
    given = SelfAttention(*arguments[:5])
    context, statistics, grad, wants_mask_grad = arguments[5:]
    given.check(plan)
    if wants_mask_grad and given.mask is None:
        raise ValueError("There is no mask to have a gradient.")
    packed_grad = plan.new_like(given.packed)
    mask_grad = attend_backward(
        plan, given, context, statistics, grad, wants_mask_grad, packed_grad
    )
    return packed_grad, mask_grad or plan.absent(torch.float32)


def _fake_gradients(*arguments: Any) -> tuple[Tensor, Tensor]:
    given, wants_mask_grad = SelfAttention(*arguments[:5]), arguments[-1]
    new, shape = given.packed.new_empty, given.mask_grad_shape if wants_mask_grad else 0
    return new(given.packed.shape), new(shape, dtype=torch.float32)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[AnyTensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[3:]


def _backward(ctx: Any, context_grad: Tensor, _: object) -> tuple[Tensor | None, ...]:
    saved, wants_mask_grad = ctx.saved_tensors, ctx.needs_input_grad[1]
    grads = BACKWARD(*saved[:3], *ctx.options, *saved[3:], context_grad, wants_mask_grad)
    return grads[0], grads[1] if wants_mask_grad else None, None, None, None


_SCHEMA = "Tensor packed, Tensor? mask, Tensor? seed, int heads, float dropout"
BACKWARD = custom_op.define(
    f"self_attention_backward({_SCHEMA}, Tensor context, Tensor statistics, Tensor context_grad, "
    "bool wants_mask_grad) -> (Tensor, Tensor)",
    _gradients,
    _fake_gradients,
)
FORWARD = custom_op.define(
    f"self_attention({_SCHEMA}) -> (Tensor, Tensor)", _forward, _fake, _backward, _setup_context
)
