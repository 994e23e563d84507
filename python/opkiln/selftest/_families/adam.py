"""Every kernel of Adam and AMSGrad, and DeepSpeed's ops for it, against the formula in float64."""

import functools

import torch

from opkiln._multi_tensor import rules
from opkiln.deepspeed._ops import reflow_cpu_adam as reflow
from opkiln.deepspeed._ops.cpu_adam import (
    adam_rollback,
    adam_update,
    adam_update_scaled_copy,
    create_adam,
)
from opkiln.deepspeed._ops.fused_adam import multi_tensor_adam
from opkiln.selftest._check import Check, Checks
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
    adamw_formula,
    check_kernels,
    check_op,
    check_reflow,
    compare,
    in_float64,
    random_tensors,
)


def adam(device: torch.device) -> Checks:
    options = rules.adam_options((BETA1, BETA2), EPS, DECAY, decoupled=True)
    for rule in (rules.ADAM, rules.AMSGRAD):
        yield from check_kernels(device, rule, options, adamw_formula)


def fused_adam(device: torch.device) -> Checks:
    def call(p: torch.Tensor, g: torch.Tensor, *state: torch.Tensor) -> None:
        lists = [[tensor] for tensor in (g, p, *state)]
        multi_tensor_adam(0, p, lists, LR, BETA1, BETA2, EPS, STEP, 1, 1, DECAY)

    return check_op("fused_adam", device, 4, adamw_formula, call)


def cpu_adam(device: torch.device) -> Checks:
    numbers = 0, STEP, LR, BETA1, BETA2, EPS, DECAY, True
    create_adam(0, LR, BETA1, BETA2, EPS, DECAY, True, False)
    yield from check_op(
        "cpu_adam", device, 4, adamw_formula, lambda *row: adam_update(*numbers, *row)
    )

    p, g, m, v, copy = random_tensors(device, [F32] * 4 + [BF16])
    before = in_float64([p, g, m, v])
    expected = adamw_formula(*before)
    adam_update_scaled_copy(*numbers, p, g, m, v, 1.0, copy)
    yield from compare("cpu_adam with a copy", [[p, g, m, v, copy]], [[*expected, expected[0]]])
    adam_rollback(*numbers, p, g, m, v)
    yield from compare("cpu_adam rolled back", [[p, g, m, v]], [[before[0], *before[2:]]])


def reflow_cpu_adam(device: torch.device) -> Checks:
    reflow.reflow_create_adam(0, num_threads=2)
    passes = reflow.reflow_adam_update_params_halfgrad, reflow.reflow_adam_update_state_halfgrad
    numbers = 0, STEP, LR, BETA1, BETA2, EPS, DECAY, True
    calls = (functools.partial(each, *numbers) for each in passes)
    yield from check_reflow("reflow_cpu_adam", device, 2, adamw_formula, *calls)

    for dtype in (F16, BF16):
        total, term = random_tensors(device, [dtype] * 2)
        expected = total.double() + term.double()
        reflow.reflow_bf16_accumulate(total, term)
        yield Check(f"reflow_cpu_adam, a sum in {dtype}".replace("torch.", ""), total, expected)
