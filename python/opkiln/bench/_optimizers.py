"""Each optimizer beside torch's and DeepSpeed's. All yield rows for the table, and notes."""

import functools
import itertools
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import torch

import opkiln.optim
from opkiln.bench import _peers, _race, _scaling
from opkiln.bench._host import Host
from opkiln.bench._race import Race
from opkiln.bench._results import BenchmarkError, Comparison
from opkiln.bench._settings import Settings

Results = Iterator[Comparison | str]

_ADAMW = {"lr": 1e-3, "eps": 1e-8, "weight_decay": 0.1}
_CLIPPED = _ADAMW | {"eps": 1e-4}  # With a tiny eps, a first step would not show the clipping.
_LION = {"lr": 1e-3, "weight_decay": 0.1}
_ADAGRAD = {"lr": 1e-3, "eps": 1e-10}
_LAMB = _ADAMW | {"lr": 0.1}
_TORCH_ADAMW = functools.partial(torch.optim.AdamW, fused=True)


def _adamw_change(options: dict[str, float], p: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
    """After bias correction, the first moments are the gradient and its square."""
    decay = options.get("weight_decay", 0.0)
    return -options["lr"] * (decay * p + g / (g.abs() + options.get("eps", 0.0)))


def _lamb_change(p: torch.Tensor, g: torch.Tensor, norm: float) -> torch.Tensor:
    root = 0.001**0.5
    direction = 0.1 * g / (root * g.abs() + _LAMB["eps"]) + _LAMB["weight_decay"] * p
    ratio = (p.norm() / direction.norm()).clamp(0.01, 10.0)
    change: torch.Tensor = -_LAMB["lr"] * root / 0.1 * ratio * direction
    return change


def _like_adamw(name: str, passes: int, options: dict[str, float], **contenders: Any) -> Race:
    """Lion's first step and Adagrad's are AdamW's too, with no eps and with no decay."""
    return Race(name, passes, options, lambda p, g, _: _adamw_change(options, p, g), contenders)


def _on_gpu(settings: Settings, race: Race, *dtypes: str) -> Results:
    for workload, shapes in settings.workloads.items():
        for dtype in (each for each in settings.dtypes if each in dtypes):
            settings.show_progress(work := f"{race.name} {workload} {dtype}")
            yield from _race.run(settings.gpu, race, work, shapes, dtype)


def _first_call_seconds() -> float:
    command = [sys.executable, "-m", "opkiln.bench._first_call"]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode != 0:
        raise BenchmarkError(f"The first call failed in a new process:\n{child.stderr}")
    return float(child.stdout.split()[-1])


def adamw(settings: Settings) -> Results:
    notes: list[str] = []
    contenders = {"opkiln.optim": opkiln.optim.AdamW, "torch fused": _TORCH_ADAMW}
    peers = _peers.optimizers(settings, "fused_adam", "FusedAdam", notes)
    race = _like_adamw("AdamW", 7, _ADAMW, **contenders, **peers)
    yield from _on_gpu(settings, race, "float32", "bfloat16", "float16")
    yield from notes
    yield f"AdamW, import and first step in a new process: {_first_call_seconds() * 1e3:.1f} ms"


class _ClippedTorchAdamW(torch.optim.AdamW):
    def step(self, closure: Any = None) -> Any:
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        return super().step(closure)


def clip(settings: Settings) -> Results:
    def change(p: torch.Tensor, g: torch.Tensor, norm: float) -> torch.Tensor:
        return _adamw_change(_CLIPPED, p, g / max(norm, 1.0))

    contenders: dict[str, _peers.Contender] = {
        "opkiln.optim": functools.partial(opkiln.optim.AdamW, max_grad_norm=1.0),
        "torch clip and fused": functools.partial(_ClippedTorchAdamW, fused=True),
    }
    race = Race("clip+AdamW", 8, _CLIPPED, change, contenders)
    yield from _on_gpu(settings, race, "float32", "bfloat16")


def stochastic(settings: Settings) -> Results:
    ours = functools.partial(opkiln.optim.AdamW, stochastic_rounding=True)
    contenders = {"opkiln.optim": ours, "torch fused, nearest": _TORCH_ADAMW}
    yield from _on_gpu(settings, _like_adamw("stochastic", 7, _ADAMW, **contenders), "bfloat16")


def lion(settings: Settings) -> Results:
    notes: list[str] = []
    contenders = {"opkiln.optim": opkiln.optim.Lion} | _peers.optimizers(
        settings, "fused_lion", "FusedLion", notes
    )
    yield from _on_gpu(settings, _like_adamw("Lion", 5, _LION, **contenders), "float32", "bfloat16")
    yield from notes


def adagrad(settings: Settings) -> Results:
    kind = "fused" if _torch_fuses_adagrad(settings.gpu.device) else "foreach"
    theirs = functools.partial(torch.optim.Adagrad, fused=kind == "fused")
    contenders = {"opkiln.optim": opkiln.optim.Adagrad, f"torch {kind}": theirs}
    race = _like_adamw("Adagrad", 5, _ADAGRAD, **contenders)
    yield from _on_gpu(settings, race, "float32", "bfloat16")


def _torch_fuses_adagrad(device: torch.device) -> bool:
    try:
        params = _race.random_parameters([(1,)], "float32", device)
        torch.optim.Adagrad(params, fused=True).step()
    except RuntimeError:
        return False
    return True


def lamb(settings: Settings) -> Results:
    notes: list[str] = []
    ours: dict[str, _peers.Contender] = {"opkiln.optim": opkiln.optim.Lamb}
    race = Race("LAMB", 10, _LAMB, _lamb_change, ours)
    peers = _peers.optimizers(settings, "fused_lamb", "FusedLamb", notes)
    yield from _on_gpu(settings, race._replace(contenders=ours | peers), "float32")
    yield from _on_gpu(settings, race, "bfloat16")  # DeepSpeed's own op has no such kernel.
    yield from notes


def _on_cpu(settings: Settings, race: Race, op: str, class_name: str) -> Results:
    """Adds DeepSpeed's class to the race."""
    dtypes = [each for each in settings.dtypes if each != "float16"]
    if not dtypes:
        return
    notes: list[str] = []
    race = race._replace(
        contenders=race.contenders | _peers.optimizers(settings, op, class_name, notes)
    )
    for threads in settings.threads:
        with Host(threads, settings.repeats) as host:
            for shapes, dtype in itertools.product(settings.cpu_workloads.values(), dtypes):
                settings.show_progress(work := f"{race.name} {threads} threads {dtype}")
                yield from _race.run(host, race, work, shapes, dtype)
            yield host.description
    yield from notes


def cpu_adamw(settings: Settings) -> Results:
    contenders = {"opkiln.optim": opkiln.optim.AdamW, "torch fused": _TORCH_ADAMW}
    race = _like_adamw("CPU AdamW", 7, _ADAMW, **contenders)
    return _on_cpu(settings, race, "cpu_adam", "DeepSpeedCPUAdam")


def cpu_adagrad(settings: Settings) -> Results:
    theirs = functools.partial(torch.optim.Adagrad, fused=True)
    contenders = {"opkiln.optim": opkiln.optim.Adagrad, "torch fused": theirs}
    race = _like_adamw("CPU Adagrad", 5, _ADAGRAD, **contenders)
    return _on_cpu(settings, race, "cpu_adagrad", "DeepSpeedCPUAdagrad")


def cpu_lion(settings: Settings) -> Results:
    race = _like_adamw("CPU Lion", 5, _LION, **{"opkiln.optim": opkiln.optim.Lion})
    return _on_cpu(settings, race, "cpu_lion", "DeepSpeedCPULion")


def scaling(settings: Settings) -> Results:
    contenders: dict[str, _peers.Contender] = {
        "AdamW": opkiln.optim.AdamW,
        "clip+AdamW": functools.partial(opkiln.optim.AdamW, max_grad_norm=1.0),
        "Adagrad": opkiln.optim.Adagrad,
        "Lion": opkiln.optim.Lion,
        "LAMB": opkiln.optim.Lamb,
    }
    return _scaling.run(settings, contenders)
