"""Plans a linear layer and its cross-entropy, a chunk of tokens at a time.

A chunk's logits are replaced with their gradient as soon as they are scored, and that gradient goes
straight into the layer's two backward products. So the logits are computed once and never kept.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from opkiln._core.dtypes import ceil_div
from opkiln._core.plan import Plan
from opkiln._core.symbols import larger, smaller
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._cross_entropy import kernels
from opkiln.ops._cross_entropy.objective import Objective

# With fewer tokens than the first, a product waits for its weights. From the second on, only the
# sum of the weight's gradient gains from more.
_FEWEST_TOKENS, _ENOUGH_TOKENS = 256, 1024
_MOST_CHUNKS = 64
_TILE = 128  # A GEMM is fastest where its sizes and strides are multiples of this.
_PIECES = 16


def rounded_up(size: int) -> int:
    return ceil_div(size, _TILE) * _TILE


def is_one_chunk(tokens: int, features: int, sums_weight_grad: bool) -> bool:
    fits = tokens <= features and (sums_weight_grad or tokens <= _ENOUGH_TOKENS)
    return fits or tokens <= _FEWEST_TOKENS


def _wanted_size(features: int, sums_weight_grad: bool) -> int:
    """Each chunk reads and writes the whole sum of the weight's gradient, so few are best.

    With as many tokens as features, the logits take the memory that the rounded gradient will.
    """
    return larger(
        features if sums_weight_grad else smaller(features, _ENOUGH_TOKENS), _FEWEST_TOKENS
    )


def _chunk_size(tokens: int, wanted: int) -> int:
    """Evens out the chunks."""
    most = rounded_up(larger(wanted, ceil_div(tokens, _MOST_CHUNKS)))
    return smaller(rounded_up(ceil_div(tokens, ceil_div(tokens, most))), tokens)


@functools.cache
def _has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch can add a 16-bit product to float32, as it can on most GPUs from 2.8 on."""
    factor = torch.zeros(8, 8, dtype=dtype, device=device)
    total = torch.zeros_like(factor, dtype=torch.float32)
    try:
        torch.addmm(total, factor, factor, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError):
        return False
    return True


def _add_product(total: Tensor, grad: Tensor, input: Tensor, is_first: bool) -> None:
    """Adds `grad.T @ input` to `total`, which is float32 and is unset at first."""
    if grad.dtype == torch.float32:
        total.addmm_(grad.t(), input, beta=0 if is_first else 1)
    elif _has_wide_products(grad.device, grad.dtype):
        beta = 0 if is_first else 1
        torch.addmm(total, grad.t(), input, out_dtype=torch.float32, beta=beta, out=total)
    else:  # In pieces, the rounded product takes little memory.
        rows = rounded_up(ceil_div(len(total), _PIECES))
        for part, columns in zip(total.split(rows), grad.split(rows, 1), strict=True):
            product = torch.mm(columns.t(), input, out=input.new_empty(part.shape))
            (part.copy_ if is_first else part.add_)(product)


def _add_rows(total: Tensor, grad: Tensor) -> None:
    total += grad.sum(0, dtype=torch.float32)


def sweep(
    plan: Plan,
    input: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec | None,
    objective: Objective,
    upstream: kernels.Upstream,
    wanted: Sequence[bool],
    chunk_size: int,
) -> tuple[TensorSpec, list[TensorSpec | None]]:
    """Returns the terms of `kernels.score`, and those of the three gradients that are `wanted`.

    The products are in the dtype of `input`, as its gradient is. The other two are float32. A
    `chunk_size` of zero leaves the choice to this function.
    """
    (tokens, features), classes = input.shape, weight.size(0)
    terms = plan.new((2, tokens), torch.float32)
    new_sum = plan.new if tokens else plan.zeros
    input_grad = plan.new_like(input) if wanted[0] else None
    weight_grad = new_sum(weight.shape, torch.float32) if wanted[1] else None
    bias_grad = plan.zeros((classes,), torch.float32) if wanted[2] else None
    if not tokens:
        return terms, [input_grad, weight_grad, bias_grad]

    weight = weight if weight.dtype == input.dtype else plan.dense(weight, input.dtype)
    bias = bias and plan.dense(bias, input.dtype)
    size = _chunk_size(tokens, chunk_size or _wanted_size(features, bool(wanted[1])))
    buffer = plan.new((size, rounded_up(classes)), input.dtype).narrow(1, 0, classes)
    for index in range(ceil_div(tokens, size)):
        rows = 0, index * size, size
        chunk, scores = input.narrow(*rows), terms.narrow(1, *rows[1:])
        logits = buffer.narrow(0, 0, chunk.size(0))
        of_chunk = objective._replace(target=objective.target.narrow(*rows))
        if bias:
            plan.call(torch.addmm, bias, chunk, weight.t(), out=logits)
        else:
            plan.call(torch.mm, chunk, weight.t(), out=logits)
        if not any(wanted):
            kernels.score(plan, logits, of_chunk, scores)
            continue
        arriving = upstream._replace(grad=upstream.grad and upstream.grad.narrow(*rows))
        kernels.score_and_overwrite(plan, logits, of_chunk, scores, arriving)
        if input_grad:
            plan.call(torch.mm, logits, weight, out=input_grad.narrow(*rows))
        if weight_grad:
            plan.call(_add_product, weight_grad, logits, chunk, index == 0)
        if bias_grad:
            plan.call(_add_rows, bias_grad, logits)
    return terms, [input_grad, weight_grad, bias_grad]
