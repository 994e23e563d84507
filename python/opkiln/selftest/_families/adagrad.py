"""Every kernel of Adagrad, and DeepSpeed's op for it, against the formula in float64."""

import torch

from opkiln._multi_tensor import rules
from opkiln.deepspeed._ops.cpu_adagrad import adagrad_update
from opkiln.selftest._check import Checks
from opkiln.selftest._families._optimizers import (
    DECAY,
    EPS,
    LR,
    STEP,
    Tensors,
    check_kernels,
    check_op,
)


def _adagrad_formula(p: torch.Tensor, g: torch.Tensor, squares: torch.Tensor) -> Tensors:
    g = g + DECAY * p
    return [p - LR * g / ((squares + g * g).sqrt() + EPS), squares + g * g]


def adagrad(device: torch.device) -> Checks:
    return check_kernels(
        device, rules.ADAGRAD, rules.adagrad_options(0, EPS, DECAY), _adagrad_formula
    )


def cpu_adagrad(device: torch.device) -> Checks:
    return check_op(
        "cpu_adagrad",
        device,
        3,
        _adagrad_formula,
        lambda *row: adagrad_update(0, STEP, LR, EPS, DECAY, *row),
    )
