"""What the benchmarks of the optimizers share."""

import itertools
from typing import Any

import torch

from opkiln.bench import _peers, _race
from opkiln.bench._contest import Results
from opkiln.bench._host import Host
from opkiln.bench._race import Race
from opkiln.bench._settings import Settings

ADAMW = {"lr": 1e-3, "eps": 1e-8, "weight_decay": 0.1}


def adamw_change(options: dict[str, float], p: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
    """After bias correction, the first moments are the gradient and its square."""
    decay = options.get("weight_decay", 0.0)
    return -options["lr"] * (decay * p + g / (g.abs() + options.get("eps", 0.0)))


def like_adamw(name: str, passes: int, options: dict[str, float], **contenders: Any) -> Race:
    """Lion's first step and Adagrad's are AdamW's too, with no eps and with no decay."""
    return Race(name, passes, options, lambda p, g, _: adamw_change(options, p, g), contenders)


def on_gpu(settings: Settings, race: Race, *dtypes: str) -> Results:
    for workload, shapes in settings.workloads.items():
        for dtype in (each for each in settings.dtypes if each in dtypes):
            settings.show_progress(work := f"{race.name} {workload} {dtype}")
            yield from _race.run(settings.gpu, race, work, shapes, dtype)


def on_cpu(settings: Settings, race: Race, op: str, class_name: str) -> Results:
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
