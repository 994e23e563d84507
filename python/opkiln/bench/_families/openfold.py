"""The two passes of OpenFold's in-place softmax, beside torch's, which write new tensors."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from opkiln.bench import _op_benchmark, _workloads
from opkiln.bench._families._row_ops import DTYPES, input_shapes
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._settings import Settings
from opkiln.bench._workloads import Shape
from opkiln.openfold import _extension

ON_GPU = ["openfold"]

_OURS = "opkiln.openfold"


def _forward() -> OpBenchmark:
    def formula(scores: Tensor) -> Tensor:
        return scores.softmax(-1)

    def ours(scores: Tensor) -> Tensor:
        _extension.forward_(scores, scores.shape[:-1].numel(), scores.size(-1))
        return scores

    contenders = {
        _OURS: Contender(ours, lambda scores: [scores.clone()]),
        "torch": Contender(formula),
    }
    return OpBenchmark(
        "OpenFold softmax", input_shapes(1, 0), formula, lambda size: 2 * size, contenders
    )


def _backward() -> OpBenchmark:
    """The limit counts only the weights, as the other two inputs are far smaller."""
    width = _workloads.OPENFOLD_VALUE_WIDTH

    def inputs(shape: Shape) -> Sequence[Shape]:
        *batch, queries, keys = shape
        return shape, (*batch, queries, width), (*batch, keys, width)

    def formula(scores: Tensor, output_grad: Tensor, values: Tensor) -> Tensor:
        weights, weights_grad = scores.softmax(-1), output_grad @ values.mT
        return weights * (weights_grad - (weights * weights_grad).sum(-1, keepdim=True))

    def after_forward(scores: Tensor, *others: Tensor) -> Sequence[Tensor]:
        return scores.softmax(-1), *others

    def ours(weights: Tensor, output_grad: Tensor, values: Tensor) -> Tensor:
        rows, columns = weights.shape[:-1].numel(), weights.size(-1)
        _extension.backward_(weights, output_grad, values, rows, columns, width)
        return weights

    def as_autograd(weights: Tensor, output_grad: Tensor, values: Tensor) -> Tensor:
        return torch._softmax_backward_data(output_grad @ values.mT, weights, -1, weights.dtype)

    contenders = {
        _OURS: Contender(ours, after_forward),
        "torch": Contender(as_autograd, after_forward),
    }
    return OpBenchmark(
        "OpenFold softmax backward", inputs, formula, lambda size: 2 * size, contenders
    )


def openfold(settings: Settings) -> Outcomes:
    for dtype, benchmark, shape in itertools.product(
        _op_benchmark.first_chosen(settings, *DTYPES),
        (_forward(), _backward()),
        _workloads.OPENFOLD_SCORES,
    ):
        yield from _op_benchmark.run(settings, benchmark._replace(notes_memory=True), shape, dtype)
