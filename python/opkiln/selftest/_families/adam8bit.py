"""Every kernel of 8-bit Adam, against the formula in float64."""

import torch

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.run import run_updates
from opkiln._multi_tensor.update import StepOptions, Update
from opkiln.optim import _coded_state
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
    Tensors,
    adamw_formula,
    compare,
    in_float64,
    random_tensors,
)

_SIZE = 20_003  # It takes several blocks, and ends inside a group and inside a vector.
_WIDEST_CELL = 0.9 / 64  # As a share of the group's scale.


def _decoded(first: torch.Tensor, second: torch.Tensor, scales: torch.Tensor) -> Tensors:
    by_element = scales.cpu().double().repeat_interleave(rules.ADAM_8BIT.group_size, 0)[:_SIZE]
    return [
        _coded_state.codebook(at == 0)[codes.cpu().long()] * by_element[:, at]
        for at, codes in enumerate((first, second))
    ]


def adam8bit(device: torch.device) -> Checks:
    options = rules.adam_options((BETA1, BETA2), EPS, DECAY, decoupled=True)
    for dtype, is_stochastic in (F32, False), (F16, False), (BF16, False), (BF16, True):
        row = random_tensors(device, [dtype] * 2, _SIZE)
        codes = [
            torch.randint(256, [_SIZE], dtype=torch.uint8).to(device, copy=True) for _ in range(2)
        ]
        scales = (torch.rand(rules.ADAM_8BIT.shape_of_scales(_SIZE)) + 0.5).to(device, copy=True)
        codes[1].copy_(codes[1].cpu().clamp(min=200))  # A tiny divisor would magnify rounding.
        param, *moments = adamw_formula(*in_float64(row), *_decoded(codes[0], codes[1], scales))
        step = StepOptions(LR, STEP, rounding_seed=1 if is_stochastic else None)
        run_updates(
            [Update(rules.ADAM_8BIT, options, step, [[it] for it in (*row, *codes, scales)])]
        )

        name = f"adam8bit {dtype}{', stochastic' * is_stochastic}".replace("torch.", "")
        yield from compare(name, [row], [[param]], stochastic=is_stochastic)
        pairs = zip(_decoded(codes[0], codes[1], scales), moments, strict=True)
        for at, (actual, moment) in enumerate(pairs):
            slack = 1.01 * _WIDEST_CELL * moment.abs().max().item()
            yield Check(f"{name}, state {at + 1}", actual, moment, slack)
