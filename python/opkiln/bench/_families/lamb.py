"""LAMB beside DeepSpeed's."""

import torch

import opkiln.optim
from opkiln.bench import _peers
from opkiln.bench._families._optimizers import ADAMW, on_gpu
from opkiln.bench._harness import Outcomes
from opkiln.bench._optimizer_benchmark import OptimizerBenchmark
from opkiln.bench._settings import Settings

ON_GPU = ["lamb"]

_LAMB = ADAMW | {"lr": 0.1}


def _lamb_change(p: torch.Tensor, g: torch.Tensor, norm: float) -> torch.Tensor:
    root = 0.001**0.5
    direction = 0.1 * g / (root * g.abs() + _LAMB["eps"]) + _LAMB["weight_decay"] * p
    ratio = (p.norm() / direction.norm()).clamp(0.01, 10.0)
    change: torch.Tensor = -_LAMB["lr"] * root / 0.1 * ratio * direction
    return change


def lamb(settings: Settings) -> Outcomes:
    notes: list[str] = []
    ours: dict[str, _peers.OptimizerFactory] = {"opkiln.optim": opkiln.optim.Lamb}
    benchmark = OptimizerBenchmark("LAMB", 10, _LAMB, _lamb_change, ours)
    peers = _peers.optimizers(settings, "fused_lamb", "FusedLamb", notes)
    yield from on_gpu(settings, benchmark._replace(contenders=ours | peers), "float32")
    yield from on_gpu(settings, benchmark, "bfloat16")  # DeepSpeed's own op has no such kernel.
    yield from notes
