"""RoPE of the queries and the keys, beside transformers' formula and Liger's kernel."""

import importlib
from collections.abc import Sequence

import torch
from torch import Tensor

from opkiln import ops
from opkiln.bench import _op_benchmark, _peers, _workloads
from opkiln.bench._families._row_ops import DTYPES, Function
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._settings import Settings
from opkiln.bench._workloads import Shape

ON_GPU = ["rope"]

_GROUP = 4  # The heads that share a key head.


def _shapes(shape: Shape) -> list[Shape]:
    batch, tokens, heads, size = shape
    return [shape, (batch, tokens, heads // _GROUP, size), (1, tokens, size // 2)]


def _as_in_a_model(query: Tensor, key: Tensor, angles: Tensor, *grads: Tensor) -> Sequence[Tensor]:
    heads = [each.transpose(1, 2) for each in (query, key, *grads)]
    return *heads[:2], angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2), *heads[2:]


def _formula(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
    def rotated(heads: Tensor) -> Tensor:
        x, y = heads.chunk(2, -1)
        return heads * cos[:, None] + torch.cat([-y, x], -1) * sin[:, None]

    return rotated(query), rotated(key)


def _with_backward(function: Function) -> Function:
    def gradients(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *grads: Tensor) -> object:
        leaves = [each.detach().requires_grad_() for each in (query, key)]
        return torch.autograd.grad(function(*leaves, cos, sin), leaves, grads)

    return gradients


def _benchmark(functions: dict[str, Function], has_backward: bool) -> OpBenchmark:
    def wrapped(function: Function) -> Function:
        return _with_backward(function) if has_backward else function

    return OpBenchmark(
        "RoPE+backward" if has_backward else "RoPE",
        lambda shape: _shapes(shape) + _shapes(shape)[: 2 * has_backward],
        lambda *inputs: wrapped(_formula)(*_as_in_a_model(*inputs)),
        lambda size: (4 if has_backward else 2) * size * (1 + 1 / _GROUP),
        {name: Contender(wrapped(each), _as_in_a_model) for name, each in functions.items()},
    )


def rope(settings: Settings) -> Outcomes:
    notes: list[str] = []
    functions: dict[str, Function] = {"opkiln.ops": ops.rope, "torch": _formula}
    if _peers.is_importable("liger_kernel", "Liger", notes):
        functions["Liger"] = importlib.import_module(
            "liger_kernel.ops.rope"
        ).LigerRopeFunction.apply
    for dtype in _op_benchmark.first_chosen(settings, *DTYPES):
        for has_backward in (False, True):
            for shape in _workloads.ROPE:
                benchmark = _benchmark(functions, has_backward)
                yield from _op_benchmark.run(settings, benchmark, shape, dtype)
    yield from notes
