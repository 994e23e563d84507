"""Self-attention with dropout on a packed projection, as the BERT layer has it. It needs a GPU.

Each row of `packed` has a token's queries, then its keys, then its values. The kernels of
kernels/attention read them in place, and write their gradients in the same layout.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln._core import checks, custom_op
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import AnyTensor, Shape, TensorSpec
from opkiln.ops import _attention, _dropout
from opkiln.ops._attention import AttentionArgs


def suits(dtype: torch.dtype, head_size: int) -> bool:
    is_aligned = head_size % checks.ALIGNMENT == 0
    return bool(dtype != torch.float32 and is_aligned and 0 < head_size <= _attention.MAX_HEAD_SIZE)


class SelfAttention(NamedTuple):
    """The arguments of `torch.ops.opkiln.self_attention`, in the order of its schema."""

    packed: Any  # [batch, tokens, 3 * heads * head size]
    mask: Any  # It is None, or is added to the scores and broadcasts to their four dimensions.
    key: Any  # That of the dropout.
    heads: int
    ratio: float

    @property
    def context_shape(self) -> Shape:
        batch, tokens, columns = self.packed.shape
        return batch, tokens, columns // 3

    @property
    def statistics_shape(self) -> Shape:
        batch, tokens, _ = self.packed.shape
        return batch, self.heads, 2, _attention.padded(tokens)

    @property
    def masks_only_keys(self) -> bool:
        return bool(self.mask.size(1) == 1 and self.mask.size(2) == 1)

    @property
    def outer_shape(self) -> Shape:
        """The kernels' batches each have a pair bias, and their sequences share one."""
        is_shared = self.mask is None or self.masks_only_keys or self.mask.size(0) == 1
        return (1, self.packed.size(0)) if is_shared else (self.packed.size(0), 1)

    @property
    def mask_grad_shape(self) -> Shape:
        batch, tokens, _ = self.packed.shape
        if self.masks_only_keys:
            return batch, 1, 1, tokens
        return self.outer_shape[0], self.heads, tokens, tokens

    def split(self, tensor: TensorSpec, parts: int) -> list[TensorSpec]:
        """Views a contiguous tensor as so many tensors with the kernels' axes."""
        _, tokens, width = self.context_shape
        whole = tensor.view(*self.outer_shape, tokens, parts, self.heads, width // self.heads)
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
            checks.check("mask", mask)
            if mask.dim() != 4:
                raise ValueError(f"mask must have four dimensions, not the shape {mask.shape}.")

    def for_kernels(self, plan: Plan) -> tuple[AttentionArgs, dict[str, Any] | None]:
        """Returns the kernels' arguments, and their dropout."""
        query, key, value = self.split(plan.aligned(plan.dense(self.packed)), 3)
        mask_bias = pair_bias = None
        if self.mask and self.masks_only_keys:
            mask_bias = self.mask.unsqueeze(0)
        elif self.mask:
            pair_bias = self.mask.unsqueeze(1)
        scale = int(query.size(4)) ** -0.5
        args = AttentionArgs(query, key, value, mask_bias, pair_bias, None, 0, scale)
        _attention.check(args)
        return args, _dropout.randomness(plan, self.key, self.ratio) if self.ratio else None


def attend(plan: Plan, given: SelfAttention, context: TensorSpec) -> TensorSpec:
    """Writes a contiguous `context`, and returns the softmax's statistics."""
    args, dropout = given.for_kernels(plan)
    statistics = plan.new(given.statistics_shape, torch.float32)
    _attention.forward(plan, args, context, statistics, dropout)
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
    args, dropout = given.for_kernels(plan)
    (output,), (output_grad,) = (given.split(plan.dense(x), 1) for x in (context, context_grad))
    statistics = plan.dense(statistics).view(*args.statistics_shape)
    _attention.check_saved(args, output, statistics, output_grad)
    mask_grad = plan.new(given.mask_grad_shape, torch.float32) if wants_mask_grad else None
    query, key, value = given.split(packed_grad, 3)
    biases = args.mask_bias and mask_grad, args.pair_bias and mask_grad
    grads = _attention.Grads(query, key, value, *biases)
    _attention.backward(plan, args, output, statistics, output_grad, grads, dropout)
    return mask_grad


def _forward(plan: Plan, *arguments: Any) -> tuple[TensorSpec, TensorSpec]:
    given = SelfAttention(*arguments)
    plan.rename(packed=given.packed, mask=given.mask, key=given.key)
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


_SCHEMA = "Tensor packed, Tensor? mask, Tensor? key, int heads, float ratio"
BACKWARD = custom_op.define(
    f"self_attention_backward({_SCHEMA}, Tensor context, Tensor statistics, Tensor context_grad, "
    "bool wants_mask_grad) -> (Tensor, Tensor)",
    _gradients,
    _fake_gradients,
)
FORWARD = custom_op.define(
    f"self_attention({_SCHEMA}) -> (Tensor, Tensor)", _forward, _fake, _backward, _setup_context
)
