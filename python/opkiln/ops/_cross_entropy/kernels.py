"""Plans cross-entropy over checked rows: kernels/cross_entropy on a GPU, and torch elsewhere.

Logits are a matrix with dense rows. What is written is allocated by the caller.
"""

from typing import Any, NamedTuple

import torch

from opkiln._core.dtypes import DTYPE_CODES, DTYPES
from opkiln._core.plan import Plan
from opkiln._core.row_kernels import Operand, RowKernels, grid_on_gpu, operand
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._cross_entropy import fallback
from opkiln.ops._cross_entropy.objective import Objective

_FAMILY = "cross_entropy"
# The kernel that works in place gives a whole multiprocessor to each row, which fewer cannot fill.
_FEWEST_CLASSES_IN_PLACE = 2**15


class Upstream(NamedTuple):
    """The gradient that arrives at each row's loss: grad * factor / divisor."""

    grad: TensorSpec | None = None  # A scalar, or a number for each row.
    divisor: TensorSpec | None = None
    factor: float = 1.0


def _upstream_fields(plan: Plan, upstream: Upstream) -> Upstream:
    grad: Any = upstream.grad
    if grad:
        grad = plan.dense(grad) if grad.is_lazy else grad
        stride = grad.stride(0) * grad.itemsize if grad.dim() else 0
        grad = Operand(grad, stride, DTYPE_CODES[grad.dtype])
    return Upstream(grad, upstream.divisor and plan.dense(upstream.divisor), upstream.factor)


def readable(plan: Plan, objective: Objective, classes: int) -> Objective:
    """Returns the objective with tensors that the kernels can read, copied only if need be."""
    target, weight = objective[:2]
    target = plan.as_rows(target, classes) if objective.has_probabilities else plan.dense(target)
    return objective._replace(target=target, weight=weight and plan.dense(weight, torch.float32))


def _launch(plan: Plan, name: str, logits: TensorSpec, objective: Objective, **given: Any) -> None:
    assert plan.gpu is not None
    kernel = plan.kernel(_FAMILY, f"{name}_{DTYPES[logits.dtype]}")
    grid = grid_on_gpu(
        *logits.shape,
        per_thread=kernel.geometry["columns_in_thread"],
        max_lanes=kernel.threads,
        wave_size=plan.gpu.wave_size,
        splits_rows=bool(kernel.geometry["splits_rows"]),
    )
    has_probabilities = objective.has_probabilities
    given["objective"] = {
        "targets": None if has_probabilities else objective.target,
        "probabilities": operand(objective.target) if has_probabilities else None,
        "class_weights": objective.weight,
        "ignore_index": int(objective.ignore_index) % 2**64,
        "label_smoothing": objective.label_smoothing,
        "softcap": objective.softcap,
        "z_loss": objective.z_loss,
    }
    fields = dict.fromkeys(kernel.arguments.fields) | given
    fields.update(grid=grid, logits=operand(logits))
    plan.launch(kernel, grid.blocks, grid.threads, **fields)


def score(
    plan: Plan,
    logits: TensorSpec,
    objective: Objective,
    terms: TensorSpec,
    statistics: TensorSpec | None = None,
) -> None:
    """Writes `terms` [2, rows]: each row's loss, and what it adds to the divisor of the mean."""
    losses, counts = terms.select(0, 0), terms.select(0, 1)
    if plan.gpu is None:
        plan.call(fallback.score, logits, objective, losses, counts)
        if statistics:  # The backward pass does without them, but every result must be set.
            plan.call(torch.Tensor.zero_, statistics)
    else:
        written = {"losses": losses, "counts": counts, "statistics": statistics}
        _launch(plan, "cross_entropy", logits, objective, **written)


def differentiate(
    plan: Plan,
    logits: TensorSpec,
    objective: Objective,
    statistics: TensorSpec,
    upstream: Upstream,
    grad: TensorSpec,
) -> None:
    if plan.gpu is None:
        plan.call(fallback.differentiate, logits, objective, upstream, grad)
        return
    _launch(
        plan,
        "cross_entropy_backward",
        logits,
        objective,
        statistics=plan.aligned(plan.dense(statistics, torch.float32).view(statistics.numel())),
        upstream=_upstream_fields(plan, upstream),
        logits_grad=operand(grad),
    )


def score_and_overwrite(
    plan: Plan, logits: TensorSpec, objective: Objective, terms: TensorSpec, upstream: Upstream
) -> None:
    """Writes `terms` as `score` does, and replaces the logits with their gradient."""
    if plan.gpu is None or logits.size(1) < _FEWEST_CLASSES_IN_PLACE:
        score(
            plan,
            logits,
            objective,
            terms,
            statistics := plan.new((logits.size(0), 2), torch.float32),
        )
        differentiate(plan, logits, objective, statistics, upstream, logits)
        return
    _launch(
        plan,
        "cross_entropy_in_place",
        logits,
        objective,
        losses=terms.select(0, 0),
        counts=terms.select(0, 1),
        upstream=_upstream_fields(plan, upstream),
        logits_grad=operand(logits),
    )


def reduced(plan: Plan, terms: TensorSpec, reduction: str) -> tuple[TensorSpec, TensorSpec | None]:
    """Returns the loss, and the divisor of the mean. Other reductions have none."""
    losses, counts = terms.select(0, 0), terms.select(0, 1)
    if reduction == "none":
        return plan.copy(plan.new_like(losses), losses), plan.absent(torch.float32)
    loss = plan.computed((), torch.float32, torch.sum, losses)
    if reduction == "sum":
        return loss, plan.absent(torch.float32)
    divisor = plan.computed((), torch.float32, torch.sum, counts)
    plan.call(torch.Tensor.div_, loss, divisor)
    return loss, divisor


def rescale(plan: Plan, input: TensorSpec, upstream: Upstream, output: TensorSpec) -> None:
    """Writes `input` times an upstream gradient that is a scalar."""
    if plan.gpu is None:
        plan.call(fallback.rescale, input, upstream, output)
        return
    fields = {"input": input, "output": output, "upstream": _upstream_fields(plan, upstream)}
    RowKernels(_FAMILY, "rescale").launch(plan, 1, input.numel(), **fields)
