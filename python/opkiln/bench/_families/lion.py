"""Lion beside DeepSpeed's."""

import opkiln.optim
from opkiln.bench import _peers
from opkiln.bench._families._optimizers import like_adamw, on_cpu, on_gpu
from opkiln.bench._harness import Outcomes
from opkiln.bench._settings import Settings

ON_GPU = ["lion"]
ON_CPU = ["cpu-lion"]

_LION = {"lr": 1e-3, "weight_decay": 0.1}


def lion(settings: Settings) -> Outcomes:
    notes: list[str] = []
    contenders = {"opkiln.optim": opkiln.optim.Lion} | _peers.optimizers(
        settings, "fused_lion", "FusedLion", notes
    )
    yield from on_gpu(settings, like_adamw("Lion", 5, _LION, **contenders), "float32", "bfloat16")
    yield from notes


def cpu_lion(settings: Settings) -> Outcomes:
    benchmark = like_adamw("CPU Lion", 5, _LION, **{"opkiln.optim": opkiln.optim.Lion})
    return on_cpu(settings, benchmark, "cpu_lion", "DeepSpeedCPULion")
