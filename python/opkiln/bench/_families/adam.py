"""AdamW beside torch's and DeepSpeed's."""

import functools
import subprocess
import sys
from typing import Any

import torch

import opkiln.optim
from opkiln.bench import _peers
from opkiln.bench._families._optimizers import ADAMW, adamw_change, like_adamw, on_cpu, on_gpu
from opkiln.bench._harness import Outcomes
from opkiln.bench._optimizer_benchmark import OptimizerBenchmark
from opkiln.bench._results import BenchmarkError
from opkiln.bench._settings import Settings

ON_GPU = ["adamw", "clip", "stochastic"]
ON_CPU = ["cpu-adamw"]

_CLIPPED = ADAMW | {"eps": 1e-4}  # With a tiny eps, a first step would not show the clipping.
_TORCH_ADAMW = functools.partial(torch.optim.AdamW, fused=True)


def _first_call_seconds() -> float:
    command = [sys.executable, "-m", "opkiln.bench._first_call"]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode != 0:
        raise BenchmarkError(f"The first call failed in a new process:\n{child.stderr}")
    return float(child.stdout.split()[-1])


def adamw(settings: Settings) -> Outcomes:
    notes: list[str] = []
    contenders = {"opkiln.optim": opkiln.optim.AdamW, "torch fused": _TORCH_ADAMW}
    peers = _peers.optimizers(settings, "fused_adam", "FusedAdam", notes)
    benchmark = like_adamw("AdamW", 7, ADAMW, **contenders, **peers)
    yield from on_gpu(settings, benchmark, "float32", "bfloat16", "float16")
    yield from notes
    yield f"AdamW, import and first step in a new process: {_first_call_seconds() * 1e3:.1f} ms"


class _ClippedTorchAdamW(torch.optim.AdamW):
    def step(self, closure: Any = None) -> Any:
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        return super().step(closure)


def clip(settings: Settings) -> Outcomes:
    def change(p: torch.Tensor, g: torch.Tensor, norm: float) -> torch.Tensor:
        return adamw_change(_CLIPPED, p, g / max(norm, 1.0))

    contenders: dict[str, _peers.OptimizerFactory] = {
        "opkiln.optim": functools.partial(opkiln.optim.AdamW, max_grad_norm=1.0),
        "torch clip and fused": functools.partial(_ClippedTorchAdamW, fused=True),
    }
    benchmark = OptimizerBenchmark("clip+AdamW", 8, _CLIPPED, change, contenders)
    yield from on_gpu(settings, benchmark, "float32", "bfloat16")


def stochastic(settings: Settings) -> Outcomes:
    ours = functools.partial(opkiln.optim.AdamW, stochastic_rounding=True)
    contenders = {"opkiln.optim": ours, "torch fused, nearest": _TORCH_ADAMW}
    yield from on_gpu(settings, like_adamw("stochastic", 7, ADAMW, **contenders), "bfloat16")


def cpu_adamw(settings: Settings) -> Outcomes:
    contenders = {"opkiln.optim": opkiln.optim.AdamW, "torch fused": _TORCH_ADAMW}
    benchmark = like_adamw("CPU AdamW", 7, ADAMW, **contenders)
    return on_cpu(settings, benchmark, "cpu_adam", "DeepSpeedCPUAdam")
