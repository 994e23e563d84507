"""Every kernel of Lion, and DeepSpeed's ops for it, against the formula in float64."""

import functools

import torch

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.run import run_updates
from opkiln._multi_tensor.update import StepOptions, Update
from opkiln.deepspeed._ops import reflow_cpu_lion as reflow
from opkiln.deepspeed._ops.cpu_lion import lion_update
from opkiln.deepspeed._ops.fused_lion import multi_tensor_lion
from opkiln.selftest._check import Check, Checks
from opkiln.selftest._families._optimizers import (
    BETA1,
    BETA2,
    BF16,
    DECAY,
    LR,
    STEP,
    Tensors,
    check_kernels,
    check_op,
    check_reflow,
)


def _lion_formula(p: torch.Tensor, g: torch.Tensor, m: torch.Tensor) -> Tensors:
    sign = (BETA1 * m + (1 - BETA1) * g).sign()
    return [p - LR * (sign + DECAY * p), BETA2 * m + (1 - BETA2) * g]


def lion(device: torch.device) -> Checks:
    yield from check_kernels(
        device, rules.LION, rules.lion_options((BETA1, BETA2), DECAY), _lion_formula
    )

    # The step is a quarter of bfloat16's spacing below 1, so a quarter of the elements must round
    # down. The slack is five standard deviations.
    row = [torch.ones(2**18, dtype=BF16).to(device, copy=True) for _ in range(3)]
    options, step = rules.lion_options((BETA1, BETA2), 0), StepOptions(2**-10, rounding_seed=1)
    run_updates([Update(rules.LION, options, step, [[tensor] for tensor in row])])
    share = (row[0].cpu() < 1).double().mean()
    yield Check(
        "stochastic rounding's bias", share, torch.tensor(0.25, dtype=torch.float64), 0.0043
    )


def fused_lion(device: torch.device) -> Checks:
    def call(p: torch.Tensor, g: torch.Tensor, m: torch.Tensor) -> None:
        multi_tensor_lion(0, p, [[g], [p], [m]], LR, BETA1, BETA2, STEP, DECAY)

    return check_op("fused_lion", device, 3, _lion_formula, call)


def cpu_lion(device: torch.device) -> Checks:
    return check_op(
        "cpu_lion",
        device,
        3,
        _lion_formula,
        lambda *row: lion_update(0, STEP, LR, BETA1, BETA2, DECAY, *row),
    )


def reflow_cpu_lion(device: torch.device) -> Checks:
    reflow.reflow_create_lion(0, num_threads=2)
    passes = reflow.reflow_lion_update_params_halfgrad, reflow.reflow_lion_update_state_halfgrad
    calls = (functools.partial(each, 0, STEP, LR, BETA1, BETA2, DECAY) for each in passes)
    return check_reflow("reflow_cpu_lion", device, 1, _lion_formula, *calls)
