"""Every kernel of LAMB, and DeepSpeed's op for it, against the formula in float64."""

import torch

from opkiln._multi_tensor import rules
from opkiln.deepspeed._ops import fused_lamb as fused_lamb_op
from opkiln.selftest._check import Checks
from opkiln.selftest._families._optimizers import (
    BETA1,
    BETA2,
    BF16,
    DECAY,
    EPS,
    F16,
    F32,
    LR,
    STEP,
    Tensors,
    check_kernels,
    compare,
    in_float64,
    random_tensors,
)


def _lamb_formula(p: torch.Tensor, g: torch.Tensor, m: torch.Tensor, v: torch.Tensor) -> Tensors:
    m, v = BETA1 * m + (1 - BETA1) * g, BETA2 * v + (1 - BETA2) * g * g
    direction = m / (v.sqrt() + EPS) + DECAY * p
    ratio = (p.norm() / direction.norm()).clamp(0.01, 10.0)
    return [p - LR * (1 - BETA2**STEP) ** 0.5 / (1 - BETA1**STEP) * ratio * direction, m, v]


def lamb(device: torch.device) -> Checks:
    options = rules.lamb_options(
        (BETA1, BETA2), EPS, DECAY, 0.01, 10.0, eps_inside_sqrt=False, bias_correction=True
    )
    return check_kernels(device, rules.LAMB, options, _lamb_formula)


def fused_lamb(device: torch.device) -> Checks:
    for dtype in (F16, BF16):
        p, g, m, v, copy = random_tensors(device, [F32, dtype, F32, F32, dtype])
        expected = _lamb_formula(*in_float64([p, g, m, v]))
        fused_lamb_op.lamb(p, copy, m, v, g, LR, BETA1, BETA2, 10, 0.01, EPS, 1, STEP, 1, 1, DECAY)
        name = f"fused_lamb with {str(dtype).removeprefix('torch.')} gradients"
        yield from compare(name, [[p, g, m, v, copy]], [[*expected, expected[0]]])
