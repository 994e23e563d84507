"""Cross-entropy, alone and with its linear layer, beside torch's and Liger's."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opkiln import ops
from opkiln.bench import _op_benchmark, _peers, _workloads
from opkiln.bench._families._row_ops import DTYPES, Function
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._settings import Settings

ON_GPU = ["cross-entropy", "linear-cross-entropy"]

_TOKENS_IN_FLOAT64 = 1024


@functools.cache
def _targets(tokens: int, classes: int, device: torch.device) -> Tensor:
    return torch.arange(tokens, device=device) * 7919 % classes


def _with_gradients(loss_of: Function) -> Function:
    def both_passes(*inputs: Tensor) -> Sequence[Tensor]:
        leaves = [each.detach().requires_grad_() for each in inputs]
        loss = loss_of(*leaves)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return both_passes


def _torchs(logits: Tensor, target: Tensor) -> Tensor:
    """transformers widens its logits in this way."""
    return functional.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)), target
    )


def _ligers(notes: list[str], name: str) -> Any:
    if not _peers.is_importable("liger_kernel", "Liger", notes):
        return None
    return getattr(importlib.import_module("liger_kernel.transformers"), name)()


def cross_entropy(settings: Settings) -> Outcomes:
    def scored(function: Function) -> Function:
        return lambda logits: function(logits, _targets(*logits.shape, logits.device))

    notes: list[str] = []
    functions: dict[str, Function] = {
        "opkiln.ops": functools.partial(ops.cross_entropy, dtype=torch.float32),
        "torch": _torchs,
    }
    if ligers := _ligers(notes, "LigerCrossEntropyLoss"):
        functions["Liger"] = ligers
    # The backward pass reads the logits again, and writes their gradient.
    for name, passes, wrap in (
        ("", 1, scored),
        ("+backward", 3, lambda f: _with_gradients(scored(f))),
    ):
        contenders = {title: Contender(wrap(each)) for title, each in functions.items()}
        benchmark = OpBenchmark(
            f"cross-entropy{name}",
            lambda shape: [shape],
            wrap(functional.cross_entropy),
            passes.__mul__,
            contenders,
            is_short=False,
        )
        for dtype in _op_benchmark.first_chosen(settings, *DTYPES):
            for shape in _workloads.LOGITS:
                yield from _op_benchmark.run(settings, benchmark, shape, dtype)
    yield from notes


def _scaled(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The logits then have a variance of 1, as a new model's do."""
    return input, weight * weight.size(1) ** -0.5


def _in_float64(input: Tensor, weight: Tensor) -> Sequence[Tensor]:
    leaves = [each.detach().requires_grad_() for each in _scaled(input, weight)]
    targets, loss = _targets(len(input), len(weight), input.device), input.new_zeros(())
    for start in range(0, len(input), _TOKENS_IN_FLOAT64):
        rows = slice(start, start + _TOKENS_IN_FLOAT64)
        logits = leaves[0][rows] @ leaves[1].t()
        share = functional.cross_entropy(logits, targets[rows], reduction="sum") / len(input)
        share.backward()
        loss += share.detach()
    return loss, *(each.grad for each in leaves if each.grad is not None)


def linear_cross_entropy(settings: Settings) -> Outcomes:
    def contender(function: Function) -> Contender:
        def loss_of(input: Tensor, weight: Tensor) -> Any:
            return function(input, weight, _targets(len(input), len(weight), input.device))

        return Contender(_with_gradients(loss_of), _scaled)

    def torchs(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return _torchs(functional.linear(input, weight), target)

    notes: list[str] = []
    contenders = {
        "opkiln.ops": contender(functools.partial(ops.linear_cross_entropy, dtype=torch.float32)),
        "torch": contender(torchs),
        "torch.compile": contender(torch.compile(torchs, dynamic=False)),
    }
    if ligers := _ligers(notes, "LigerFusedLinearCrossEntropyLoss"):
        contenders["Liger"] = contender(lambda input, weight, target: ligers(weight, input, target))
    benchmark = OpBenchmark(
        "linear cross-entropy",
        lambda shape: [shape[:2], (shape[2], shape[1])],
        _in_float64,
        None,
        contenders,
        is_short=False,
        notes_memory=True,
    )
    for dtype in _op_benchmark.first_chosen(settings, "bfloat16", "float32"):
        for shape in _workloads.HEAD:
            yield from _op_benchmark.run(settings, benchmark, shape, dtype)
    yield from notes
