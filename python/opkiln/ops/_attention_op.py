"""A `Problem` as a torch op with a derivative."""

from typing import Any

import torch
from torch import Tensor

from opkiln._placement import Placement
from opkiln.ops import _attention_kernels, _attention_with_torch, _library, _operands, _tiles
from opkiln.ops._attention_kernels import HEAD_SIZES, PANEL
from opkiln.ops._attention_problem import Problem

MAX_LENGTH = 2**16 * PANEL  # A visit numbers its panel in 16 bits.
BLOCK_SIZES = range(16, 129, 16)


def fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Whether it broadcasts to `whole`, which has as many dimensions."""
    pairs = zip(shape, whole, strict=False)
    return len(shape) == len(whole) and all(size == 1 or size == full for size, full in pairs)


def blocks_of(length: int, block_size: int) -> int:
    return (length + block_size - 1) // block_size


def _place(problem: Problem, **others: Tensor) -> Placement | None:
    """A traced call skips the public checks, and a saved tensor may have changed since them."""
    query, key, value, mask_bias, pair_bias, layout, block_size, _ = problem
    batches, sequences, queries, heads, size = query.shape
    keys = key.size(2)
    is_right = (
        key.shape == value.shape == (batches, sequences, keys, heads, size)
        and query.dtype == key.dtype == value.dtype
        and (size % _tiles.ALIGNMENT == 0 and size <= HEAD_SIZES[-1])
        and max(queries, keys) <= MAX_LENGTH
        and (mask_bias is None or fits(mask_bias.shape, problem.mask_shape))
        and (pair_bias is None or fits(pair_bias.shape, problem.pair_shape))
    )
    if is_right and layout is not None:
        is_right = (
            block_size in BLOCK_SIZES
            and layout.dtype == torch.bool
            and len(layout) in (1, heads)
            and layout.shape[1:] == (blocks_of(queries, block_size), blocks_of(keys, block_size))
        )
    tensors = dict(zip(problem._fields, problem[:6], strict=False))
    if not is_right:
        shapes = {name: tuple(each.shape) for name, each in tensors.items() if each is not None}
        raise ValueError(
            f"Attention needs heads of 8, 16 and so on to 128, and tensors that agree: {shapes}."
        )
    return _operands.common_place(**tensors, **others)


def _statistics_shape(query: Tensor) -> tuple[int, ...]:
    batches, sequences, queries, heads, _ = query.shape
    return batches, sequences, heads, 2, blocks_of(queries, PANEL) * PANEL


def _room_for_results(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    statistics = query.new_empty(_statistics_shape(query), dtype=torch.float32)
    return query.new_empty(query.shape), statistics


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    place = _place(problem := Problem(*arguments))
    output, statistics = _room_for_results(problem.query)
    if not (problem.query.numel() and problem.key.numel()):
        return output.zero_(), statistics.zero_()
    if place is None:
        _attention_with_torch.forward(problem, output, statistics)
    else:
        _attention_kernels.forward(place, problem, output, statistics)
    return output, statistics


def _zero_grads(*arguments: Any) -> tuple[Tensor, ...]:
    problem, are_wanted = Problem(*arguments[:-5]), arguments[-2:]
    shapes = zip((problem.mask_shape, problem.pair_shape), are_wanted, strict=True)
    return (
        *(each.new_zeros(each.shape) for each in problem[:3]),
        *(
            problem.query.new_zeros(shape if is_wanted else 0, dtype=torch.float32)
            for shape, is_wanted in shapes
        ),
    )


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    problem, (output, statistics, output_grad, *are_wanted) = (
        Problem(*arguments[:-5]),
        arguments[-5:],
    )
    place = _place(problem, output=output, statistics=statistics, output_grad=output_grad)
    query = problem.query
    for name, tensor, shape, dtype in (
        ("output", output, query.shape, query.dtype),
        ("output_grad", output_grad, query.shape, query.dtype),
        ("statistics", statistics, _statistics_shape(query), torch.float32),
    ):
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(f"{name} must be {dtype} of the shape {tuple(shape)}.")
    if not (query.numel() and problem.key.numel()):
        return _zero_grads(*arguments)
    if place is None:
        grads = _attention_with_torch.backward(problem, output_grad, *are_wanted)
    else:
        grads = _attention_kernels.backward(place, problem, *arguments[-5:])
    return tuple(statistics.new_empty(0) if each is None else each for each in grads)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, output_grad: Tensor | None, _: object) -> tuple[Tensor | None, ...]:
    """Autograd sums the biases' gradients to their shapes, and only then rounds them."""
    if output_grad is None:
        return (None,) * len(Problem._fields)
    saved, is_needed = ctx.saved_tensors, ctx.needs_input_grad
    grads = BACKWARD(*saved[:6], *ctx.options, *saved[6:], output_grad, *is_needed[3:5])
    return *(grad if is_needed[i] else None for i, grad in enumerate(grads)), None, None, None


_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask_bias, Tensor? pair_bias, Tensor? layout, "
    "int block_size, float scale"
)
FORWARD = _library.define(
    f"attention({_PROBLEM}) -> (Tensor, Tensor)",
    _forward,
    _room_for_results,
    _differentiate,
    _remember,
)
BACKWARD = _library.define(
    f"attention_backward({_PROBLEM}, Tensor output, Tensor statistics, Tensor output_grad, "
    "bool wants_mask_grad, bool wants_pair_grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _zero_grads,
)
