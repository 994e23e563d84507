"""Registers attention's forward and backward passes as `torch.ops.opkiln` ops, with autograd."""

from typing import Any

import torch
from torch import Tensor

from opkiln._core import checks, custom_op
from opkiln._placement import Placement
from opkiln.ops._attention import fallback, kernels
from opkiln.ops._attention.kernels import HEAD_SIZES, PANEL, AttentionArgs

MAX_LENGTH = 2**16 * PANEL  # The index of active blocks numbers a panel in 16 bits.
BLOCK_SIZES = range(16, 129, 16)


def fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `whole` and has as many dimensions."""
    pairs = zip(shape, whole, strict=False)
    return len(shape) == len(whole) and all(size == 1 or size == full for size, full in pairs)


def blocks_of(length: int, block_size: int) -> int:
    return (length + block_size - 1) // block_size


def _place(args: AttentionArgs, **others: Tensor) -> Placement | None:
    """Checks the op's arguments, and returns their GPU and stream, or None on the CPU.

    A traced call skips the public checks, and a saved tensor may have changed since they ran.
    """
    query, key, value, mask_bias, pair_bias, layout, block_size, _ = args
    batches, sequences, queries, heads, size = query.shape
    keys = key.size(2)
    is_right = (
        key.shape == value.shape == (batches, sequences, keys, heads, size)
        and query.dtype == key.dtype == value.dtype
        and (size % checks.ALIGNMENT == 0 and size <= HEAD_SIZES[-1])
        and max(queries, keys) <= MAX_LENGTH
        and (mask_bias is None or fits(mask_bias.shape, args.mask_shape))
        and (pair_bias is None or fits(pair_bias.shape, args.pair_shape))
    )
    if is_right and layout is not None:
        is_right = (
            block_size in BLOCK_SIZES
            and layout.dtype == torch.bool
            and len(layout) in (1, heads)
            and layout.shape[1:] == (blocks_of(queries, block_size), blocks_of(keys, block_size))
        )
    tensors = dict(zip(args._fields, args[:6], strict=False))
    if not is_right:
        shapes = {name: tuple(each.shape) for name, each in tensors.items() if each is not None}
        raise ValueError(
            f"Attention needs heads of 8, 16 and so on to 128, and tensors that agree: {shapes}."
        )
    return checks.common_place(**tensors, **others)


def _statistics_shape(query: Tensor) -> tuple[int, ...]:
    """Each query, padded to a whole panel, saves the row maximum and 1 / row sum of its softmax."""
    batches, sequences, queries, heads, _ = query.shape
    return batches, sequences, heads, 2, blocks_of(queries, PANEL) * PANEL


def _fake(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    statistics = query.new_empty(_statistics_shape(query), dtype=torch.float32)
    return query.new_empty(query.shape), statistics


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    place = _place(args := AttentionArgs(*arguments))
    output, statistics = _fake(args.query)
    if not (args.query.numel() and args.key.numel()):
        return output.zero_(), statistics.zero_()
    if place is None:
        fallback.forward(args, output, statistics)
    else:
        kernels.forward(place, args, output, statistics)
    return output, statistics


def _zero_grads(*arguments: Any) -> tuple[Tensor, ...]:
    args, are_wanted = AttentionArgs(*arguments[:-5]), arguments[-2:]
    shapes = zip((args.mask_shape, args.pair_shape), are_wanted, strict=True)
    return (
        *(each.new_zeros(each.shape) for each in args[:3]),
        *(
            args.query.new_zeros(shape if is_wanted else 0, dtype=torch.float32)
            for shape, is_wanted in shapes
        ),
    )


def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    args, (output, statistics, output_grad, *are_wanted) = (
        AttentionArgs(*arguments[:-5]),
        arguments[-5:],
    )
    place = _place(args, output=output, statistics=statistics, output_grad=output_grad)
    query = args.query
    for name, tensor, shape, dtype in (
        ("output", output, query.shape, query.dtype),
        ("output_grad", output_grad, query.shape, query.dtype),
        ("statistics", statistics, _statistics_shape(query), torch.float32),
    ):
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(f"{name} must be {dtype} of the shape {tuple(shape)}.")
    if not (query.numel() and args.key.numel()):
        return _zero_grads(*arguments)
    if place is None:
        grads = fallback.backward(args, output_grad, *are_wanted)
    else:
        grads = kernels.backward(place, args, *arguments[-5:])
    return tuple(statistics.new_empty(0) if each is None else each for each in grads)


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
FORWARD = custom_op.define(
    f"attention({_ARGS_SCHEMA}) -> (Tensor, Tensor)",
    _forward,
    _fake,
    _backward,
    _setup_context,
)
BACKWARD = custom_op.define(
    f"attention_backward({_ARGS_SCHEMA}, Tensor output, Tensor statistics, Tensor output_grad, "
    "bool wants_mask_grad, bool wants_pair_grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _gradients,
    _zero_grads,
)
