"""What the benchmarks of the optimizers share."""

import itertools
from typing import Any

import torch

from opkiln.bench import _optimizer_benchmark, _peers
from opkiln.bench._harness import Outcomes
from opkiln.bench._host import Host
from opkiln.bench._optimizer_benchmark import OptimizerBenchmark
from opkiln.bench._settings import Settings

ADAMW = {"lr": 1e-3, "eps": 1e-8, "weight_decay": 0.1}


def adamw_change(options: dict[str, float], p: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
    """After bias correction, the first moments are the gradient and its square."""
    decay = options.get("weight_decay", 0.0)
    return -options["lr"] * (decay * p + g / (g.abs() + options.get("eps", 0.0)))


def like_adamw(
    name: str, passes: int, options: dict[str, float], **contenders: Any
) -> OptimizerBenchmark:
    """Lion's first step equals AdamW's with no eps, and Adagrad's equals it with no decay."""
    return OptimizerBenchmark(
        name, passes, options, lambda p, g, _: adamw_change(options, p, g), contenders
    )


def on_gpu(settings: Settings, benchmark: OptimizerBenchmark, *dtypes: str) -> Outcomes:
    for workload, shapes in settings.workloads.items():
        for dtype in (each for each in settings.dtypes if each in dtypes):
            settings.show_progress(work := f"{benchmark.name} {workload} {dtype}")
            yield from _optimizer_benchmark.run(settings.gpu, benchmark, work, shapes, dtype)


def on_cpu(settings: Settings, benchmark: OptimizerBenchmark, op: str, class_name: str) -> Outcomes:
    """Runs the benchmark at each thread count, with DeepSpeed's class among the contenders."""
    dtypes = [each for each in settings.dtypes if each != "float16"]
    if not dtypes:
        return
    notes: list[str] = []
    benchmark = benchmark._replace(
        contenders=benchmark.contenders | _peers.optimizers(settings, op, class_name, notes)
    )
    for threads in settings.threads:
        with Host(threads, settings.repeats) as host:
            for shapes, dtype in itertools.product(settings.cpu_workloads.values(), dtypes):
                settings.show_progress(work := f"{benchmark.name} {threads} threads {dtype}")
                yield from _optimizer_benchmark.run(host, benchmark, work, shapes, dtype)
            yield host.description
    yield from notes
