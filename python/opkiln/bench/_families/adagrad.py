"""Adagrad beside torch's and DeepSpeed's."""

import functools

import torch

import opkiln.optim
from opkiln.bench import _optimizer_benchmark
from opkiln.bench._families._optimizers import like_adamw, on_cpu, on_gpu
from opkiln.bench._harness import Outcomes
from opkiln.bench._settings import Settings

ON_GPU = ["adagrad"]
ON_CPU = ["cpu-adagrad"]

_ADAGRAD = {"lr": 1e-3, "eps": 1e-10}


def _torch_fuses_adagrad(device: torch.device) -> bool:
    try:
        params = _optimizer_benchmark.random_parameters([(1,)], "float32", device)
        torch.optim.Adagrad(params, fused=True).step()
    except RuntimeError:
        return False
    return True


def adagrad(settings: Settings) -> Outcomes:
    kind = "fused" if _torch_fuses_adagrad(settings.gpu.device) else "foreach"
    theirs = functools.partial(torch.optim.Adagrad, fused=kind == "fused")
    contenders = {"opkiln.optim": opkiln.optim.Adagrad, f"torch {kind}": theirs}
    benchmark = like_adamw("Adagrad", 5, _ADAGRAD, **contenders)
    yield from on_gpu(settings, benchmark, "float32", "bfloat16")


def cpu_adagrad(settings: Settings) -> Outcomes:
    theirs = functools.partial(torch.optim.Adagrad, fused=True)
    contenders = {"opkiln.optim": opkiln.optim.Adagrad, "torch fused": theirs}
    benchmark = like_adamw("CPU Adagrad", 5, _ADAGRAD, **contenders)
    return on_cpu(settings, benchmark, "cpu_adagrad", "DeepSpeedCPUAdagrad")
