"""What the benchmarks of generating text share: the check of the text, and the timing."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opkiln.bench import _harness
from opkiln.bench._harness import Samples
from opkiln.bench._results import Comparison
from opkiln.bench._settings import Settings

_MOST_GENERATIONS = 5  # A generation takes about a second.
_LOGIT_TOLERANCE = 0.1


@torch.no_grad()
def is_greedy(exact: Any, text: Tensor, start: int) -> bool:
    """Rounding may swap two tokens that are as likely, so each need only be nearly the best."""
    logits = exact(text[:, :-1]).logits[:, start - 1 :]
    chosen = logits.gather(-1, text[:, start:, None])
    return bool((logits.amax(-1, keepdim=True) - chosen < _LOGIT_TOLERANCE).all())


def compare(settings: Settings, work: str, calls: Mapping[str, Callable[..., Any]]) -> Comparison:
    """These calls wait for the GPU, so only the profiler can find its time."""
    return _harness.compare(
        work,
        calls,
        lambda call: Samples([settings.gpu.seconds_once(call)]),
        on_gpu=lambda call, _: settings.gpu.seconds_profiled(call),
        rounds=min(settings.repeats, _MOST_GENERATIONS),
    )
