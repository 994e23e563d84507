"""Plans the two passes of OpenFold's in-place softmax, on the kernels of kernels/softmax."""

import math
from collections.abc import Iterator

import torch

from opkiln._core import checks, in_place
from opkiln._core.dtypes import ceil_div
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.symbols import larger, smaller
from opkiln._core.tensor_spec import AnyTensor, TensorSpec
from opkiln.ops import _softmax

# The weights' gradient would be as large as the weights, so it is made a chunk at a time. A chunk
# has enough elements to keep a GPU busy for longer than the host takes to launch the next.
_FEWEST_IN_CHUNK = 2**24
_SHARES = 32  # A chunk may be one of so many shares of the weights, which keeps the plan short.


def _check_rows(name: str, tensor: AnyTensor, rows: int, columns: int) -> None:
    checks.check(name, tensor)
    if not tensor.dim() or (math.prod(tensor.shape[:-1]), tensor.shape[-1]) != (rows, columns):
        raise ValueError(
            f"{name} must have {rows} rows of {columns} columns, as the call says, but has the "
            f"shape {tuple(tensor.shape)}."
        )


@planned
def _overwrite(plan: Plan, scores: TensorSpec, rows: int, columns: int) -> None:
    _check_rows("scores", scores, rows, columns)
    with in_place.writing(plan, [scores], scores=scores) as (written,):
        _softmax.softmax_in_place(plan, written)


def forward(scores: torch.Tensor, rows: int, columns: int) -> None:
    if torch.is_grad_enabled() and getattr(scores, "requires_grad", False):
        # Autograd would not see a kernel's write, and would leave softmax out of the gradient.
        _check_rows("scores", scores, rows, columns)
        scores.copy_(_softmax.softmax(scores, -1))
    else:
        _overwrite(scores, rows, columns)


def _chunks(matrices: int, queries: int, keys: int) -> Iterator[tuple[tuple[int, int, int], ...]]:
    """Yields the arguments of `narrow` for each chunk's matrices, and for its queries.

    A chunk is several whole matrices or some rows of one, so it is contiguous. None is larger than
    the first.
    """
    elements = larger(_FEWEST_IN_CHUNK, ceil_div(matrices * queries * keys, _SHARES))
    rows = larger(elements // keys, 1)
    together, rows = larger(rows // queries, 1), smaller(rows, queries)
    for group in range(ceil_div(matrices, together)):
        for part in range(ceil_div(queries, rows)):
            yield (0, group * together, together), (1, part * rows, rows)


def _overwrite_with_gradient(
    plan: Plan, weights: TensorSpec, output_grad: TensorSpec, values: TensorSpec
) -> None:
    """The tensors are contiguous batches of matrices, in one dtype."""
    buffer = None
    for matrices, queries in _chunks(*weights.shape):
        chunk = weights.narrow(*matrices).narrow(*queries)
        buffer = buffer or plan.new((chunk.numel(),), chunk.dtype)
        weights_grad = buffer.narrow(0, 0, chunk.numel()).view(*chunk.shape)
        left, right = output_grad.narrow(*matrices).narrow(*queries), values.narrow(*matrices)
        plan.call(torch.bmm, left, right.transpose(1, 2), out=weights_grad)
        _softmax.softmax_backward_in_place(plan, chunk, weights_grad)


@planned
def backward(
    plan: Plan,
    weights: TensorSpec,
    output_grad: TensorSpec,
    values: TensorSpec,
    rows: int,
    columns: int,
    value_width: int,
) -> None:
    _check_rows("weights", weights, rows, columns)
    if weights.dim() < 2:
        raise ValueError(f"weights must be [..., queries, keys], not {tuple(weights.shape)}.")
    *batch, queries, keys = weights.shape
    for name, tensor, length in (("output_grad", output_grad, queries), ("values", values, keys)):
        checks.check(name, tensor)
        checks.check_shape(name, tensor, (*batch, length, value_width), "to suit weights")
    if not weights.numel():
        return

    def as_matrices(tensor: TensorSpec) -> TensorSpec:
        return plan.dense(tensor, weights.dtype).view(math.prod(batch), *tensor.shape[-2:])

    # A factor that shares the weights' memory must be read before any chunk is written.
    factors = [
        plan.copy(plan.new_like(each), each) if in_place.may_overlap(each, weights) else each
        for each in (output_grad, values)
    ]
    with in_place.writing(plan, [weights], weights=weights) as written:
        _overwrite_with_gradient(plan, *map(as_matrices, [*written, *factors]))
