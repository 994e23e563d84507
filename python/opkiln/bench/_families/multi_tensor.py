"""How an optimizer step's time and its temporary memory grow with the model."""

import functools
import statistics

import opkiln.optim
from opkiln.bench import _peers, _race, _workloads
from opkiln.bench._contest import Results
from opkiln.bench._settings import Settings

ON_GPU = ["scaling"]


_ROUNDS = 3


def scaling(settings: Settings) -> Results:
    contenders: dict[str, _peers.Contender] = {
        "AdamW": opkiln.optim.AdamW,
        "clip+AdamW": functools.partial(opkiln.optim.AdamW, max_grad_norm=1.0),
        "Adagrad": opkiln.optim.Adagrad,
        "Lion": opkiln.optim.Lion,
        "LAMB": opkiln.optim.Lamb,
    }
    gpu = settings.gpu
    for growth, pair in _workloads.TENFOLD.items():
        settings.show_progress(growth)
        models = [_race.random_parameters(shapes, "float32", gpu.device) for shapes in pair]
        for name, make in contenders.items():
            steps = [make(params).step for params in models]
            samples: list[list[float]] = [[], []]
            for index in [0, 1] * _ROUNDS:
                samples[index] += gpu.seconds_in_a_loop(steps[index])
            small, large = map(statistics.median, samples)
            less, more = map(gpu.peak_bytes, steps)
            yield (
                f"{name}, {growth}: {small * 1e3:.2f} to {large * 1e3:.2f} ms, "
                f"{large / small:.1f}x; temporaries of {less:,} to {more:,} bytes"
            )
            del steps
