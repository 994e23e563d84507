"""Checks of hyperparameters. They run at every step, as schedulers change them."""

import math

import torch

from opkiln import _placement
from opkiln.ops._update import Number


def on_host(name: str, value: Number) -> float:
    if isinstance(value, torch.Tensor) and _placement.placement(value) is not None:
        raise ValueError(f"{name} must be a number: reading it from the GPU would stall each step.")
    return float(value)


def betas(values: tuple[Number, Number]) -> tuple[float, float]:
    if len(values) != 2:
        raise ValueError(f"betas must be two numbers, not {values}.")
    pair = on_host("beta1", values[0]), on_host("beta2", values[1])
    for name, beta in zip(("beta1", "beta2"), pair, strict=True):
        if not 0.0 <= beta < 1.0:
            raise ValueError(f"{name} must be at least 0 and less than 1, not {beta}.")
    return pair


def moment_options(values: tuple[Number, Number], bias_correction: bool) -> dict[str, float]:
    """Returns the fields of a MomentOptions."""
    beta1, beta2 = betas(values)

    def log(beta: float) -> float:
        return math.log(beta) if bias_correction and beta > 0.0 else -math.inf

    return {
        "beta2": beta2,
        "one_minus_beta1": 1.0 - beta1,
        "one_minus_beta2": 1.0 - beta2,
        "log_beta1": log(beta1),
        "log_beta2": log(beta2),
    }
