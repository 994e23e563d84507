"""Where each rule takes the model, in float64 and with neither opkiln nor DeepSpeed."""

from collections.abc import Iterable
from typing import Any

import torch

from tests.support.references import BY_NAME
from tests.workflows import problem

# DeepSpeed's front ends, torch and opkiln.optim all take these, and differ in their defaults.
_SHARED = {"lr": 0.01, "weight_decay": 0.1}
OPTIONS: dict[str, dict[str, Any]] = {
    "Adam": _SHARED | {"betas": (0.8, 0.95), "eps": 1e-5},
    "AdamW": _SHARED | {"betas": (0.8, 0.95), "eps": 1e-5},
    "Adagrad": _SHARED | {"eps": 1e-5},
    "Lion": _SHARED | {"betas": (0.83, 0.97)},
    "Lamb": _SHARED | {"betas": (0.8, 0.95), "eps": 1e-5},
}


def trained(
    rule: str, *ranks: Iterable[torch.Tensor], clip: float = 0, **options: Any
) -> problem.Weights:
    """Returns the weights after the batches of `ranks`, or else after the usual ones."""
    model = problem.Model().double()
    matrices, biases = problem.groups(model)
    options = OPTIONS[rule] | options
    optimizers = [
        BY_NAME[rule](matrices["params"], **options),
        BY_NAME[rule](biases["params"], **options | {"weight_decay": biases["weight_decay"]}),
    ]
    for batches in zip(*ranks or [problem.batches()], strict=True):
        model.zero_grad()
        (sum(map(model, batches)) / len(batches)).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer in optimizers:
            optimizer.step()
    return problem.weights(model)


def trained_with_alternating_moments() -> problem.Weights:
    """AdamW as ZenFlow's process runs it: odd and even steps share a count, but not moments."""
    model = problem.Model().double()
    optimizers = [torch.optim.AdamW(problem.groups(model), **OPTIONS["AdamW"]) for _ in range(2)]
    for optimizer in optimizers:
        for param in model.parameters():
            moments = {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[param] = {"step": torch.tensor(0.0), **moments}
    for done, batch in enumerate(problem.batches()):
        for state in optimizers[done % 2].state.values():
            state["step"].fill_(done)
        problem.train(model, optimizers[done % 2], [batch])
    return problem.weights(model)
