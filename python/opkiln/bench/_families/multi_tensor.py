"""How an optimizer step's time and its temporary memory grow with the model."""

import functools

import opkiln.optim
from opkiln.bench import _harness, _optimizer_benchmark, _peers, _workloads
from opkiln.bench._harness import Outcomes, Samples
from opkiln.bench._settings import Settings

ON_GPU = ["scaling"]


def scaling(settings: Settings) -> Outcomes:
    contenders: dict[str, _peers.OptimizerFactory] = {
        "AdamW": opkiln.optim.AdamW,
        "clip+AdamW": functools.partial(opkiln.optim.AdamW, max_grad_norm=1.0),
        "Adagrad": opkiln.optim.Adagrad,
        "Lion": opkiln.optim.Lion,
        "LAMB": opkiln.optim.Lamb,
    }
    gpu = settings.gpu
    for growth, pair in _workloads.TENFOLD.items():
        settings.show_progress(growth)
        models = [
            _optimizer_benchmark.random_parameters(shapes, "float32", gpu.device) for shapes in pair
        ]
        for name, make in contenders.items():
            steps = {"small": make(models[0]).step, "large": make(models[1]).step}
            both = _harness.compare(name, steps, lambda step: Samples(gpu.seconds_in_a_loop(step)))
            small, large = (timing.in_a_loop for timing in both.timings)
            less, more = map(gpu.peak_bytes, steps.values())
            yield (
                f"{name}, {growth}: {small:.2f} to {large:.2f} ms, "
                f"{large / small:.1f}x; temporaries of {less:,} to {more:,} bytes"
            )
            del steps
