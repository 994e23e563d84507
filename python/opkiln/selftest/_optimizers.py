"""Every optimizer kernel and op, against the formulas in float64.

Tensors are made on the host and only copied, so none of torch's own GPU kernels is involved.
"""

from collections.abc import Callable, Iterator, Sequence

import torch

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.run import run_updates
from opkiln._multi_tensor.update import Rule, StepOptions, Update
from opkiln.deepspeed._ops import fused_lamb as fused_lamb_op
from opkiln.deepspeed._ops.cpu_adagrad import adagrad_update
from opkiln.deepspeed._ops.cpu_adam import (
    adam_rollback,
    adam_update,
    adam_update_scaled_copy,
    create_adam,
)
from opkiln.deepspeed._ops.cpu_lion import lion_update
from opkiln.deepspeed._ops.fused_adam import multi_tensor_adam
from opkiln.deepspeed._ops.fused_lion import multi_tensor_lion
from opkiln.selftest._check import Check

Checks = Iterator[Check]
Row = list[torch.Tensor]  # A parameter, its gradient and its state.
Formula = Callable[..., Row]  # Returns the parameter and its state.

LR, BETA1, BETA2, EPS, DECAY, STEP = 0.125, 0.75, 0.875, 1e-3, 0.25, 3
_F32, _F16, _BF16 = torch.float32, torch.float16, torch.bfloat16
# The parameter's dtype, the state's, and whether rounding is stochastic.
_FORMATS = [(_F32, _F32, False), (_F16, _F16, False), (_F16, _F32, False)] + [
    (*pair, stochastic)
    for pair in ((_BF16, _BF16), (_BF16, _F32), (_F32, _BF16))
    for stochastic in (False, True)
]
# Sizes and offsets: many blocks, ragged ends, an empty tensor, and a start that is not aligned.
_LAYOUTS = [(70_000, 0), (2049, 0), (0, 0), (1, 0), (4100, 1)]


def _adamw_formula(
    p: torch.Tensor, g: torch.Tensor, m: torch.Tensor, v: torch.Tensor, *largest: torch.Tensor
) -> Row:
    m, v = BETA1 * m + (1 - BETA1) * g, BETA2 * v + (1 - BETA2) * g * g
    state = [m, v, *(each.maximum(v) for each in largest)]
    direction = m / (1 - BETA1**STEP) / ((state[-1] / (1 - BETA2**STEP)).sqrt() + EPS)
    return [p - LR * (direction + DECAY * p), *state]


def _lion_formula(p: torch.Tensor, g: torch.Tensor, m: torch.Tensor) -> Row:
    sign = (BETA1 * m + (1 - BETA1) * g).sign()
    return [p - LR * (sign + DECAY * p), BETA2 * m + (1 - BETA2) * g]


def _adagrad_formula(p: torch.Tensor, g: torch.Tensor, squares: torch.Tensor) -> Row:
    g = g + DECAY * p
    return [p - LR * g / ((squares + g * g).sqrt() + EPS), squares + g * g]


def _lamb_formula(p: torch.Tensor, g: torch.Tensor, m: torch.Tensor, v: torch.Tensor) -> Row:
    _, m, v = _adamw_formula(p, g, m, v)
    direction = m / (v.sqrt() + EPS) + DECAY * p
    ratio = (p.norm() / direction.norm()).clamp(0.01, 10.0)
    return [p - LR * (1 - BETA2**STEP) ** 0.5 / (1 - BETA1**STEP) * ratio * direction, m, v]


def _random_row(
    device: torch.device, dtypes: Sequence[torch.dtype], size: int = 5000, offset: int = 0
) -> Row:
    """Gradients are multiples of 1/2 and state is odd in 1/32, so Lion's sign is never close."""
    param, grad = torch.randn(size + offset), torch.randint(-8, 9, [size + offset]) / 2
    state = [(2 * torch.randint(8, 32, grad.shape) + 1) / 32 for _ in dtypes[2:]]
    pairs = zip([param, grad, *state], dtypes, strict=True)
    return [values.to(dtype).to(device, copy=True)[offset:] for values, dtype in pairs]


def _exact(row: Row) -> Row:
    return [tensor.cpu().double() for tensor in row]


def _compare(
    name: str,
    rows: Sequence[Row],
    expected: Sequence[Row],
    *,
    stochastic: bool = False,
    through_state: bool = False,
) -> Checks:
    written = zip(*([param, *state] for param, _, *state in rows), strict=True)
    for column, (tensors, wanted) in enumerate(
        zip(written, zip(*expected, strict=True), strict=True)
    ):
        actual, want = torch.cat([tensor.cpu() for tensor in tensors]), torch.cat(wanted)
        slack = torch.full_like(want, 1e-6)
        if stochastic and actual.dtype == _BF16:  # It may take the farther neighbour.
            slack += torch.finfo(_BF16).eps / 2 * want.abs()
        if through_state and column == 0:  # LAMB steps along its moments as they were stored.
            slack += 4 * LR * torch.finfo(rows[0][2].dtype).eps * want.abs().max()
        yield Check(f"{name}, {f'state {column}' if column else 'parameter'}", actual, want, slack)


def _kernels(device: torch.device, rule: Rule, options: bytes, formula: Formula) -> Checks:
    for dtype, state_dtype, stochastic in _FORMATS:
        dtypes = [dtype, dtype, *[state_dtype] * len(rule.state)]
        rows = [_random_row(device, dtypes, *layout) for layout in _LAYOUTS]
        before = [_exact(row) for row in rows]
        limit = torch.cat([grad for _, grad, *_ in before]).norm().item() / 2
        counts = torch.full([len(rows)], STEP - 1.0).to(device, copy=True)
        step = StepOptions(LR, max_grad_norm=limit, rounding_seed=1 if stochastic else None)
        columns = [list(column) for column in zip(*rows, strict=True)]
        run_updates([Update(rule, options, step, columns, list(counts.unbind()))])

        expected = [formula(param, grad / 2, *state) for param, grad, *state in before]
        name = f"{rule.kernel} {dtype} with {state_dtype} state{', stochastic' * stochastic}"
        yield from _compare(
            name.replace("torch.", ""),
            rows,
            expected,
            stochastic=stochastic,
            through_state=rule is rules.LAMB,
        )


def _op(
    name: str, device: torch.device, tensors: int, formula: Formula, call: Callable[..., object]
) -> Checks:
    row = _random_row(device, [_F32] * tensors)
    expected = formula(*_exact(row))
    call(*row)
    return _compare(name, [row], [expected])


def adam(device: torch.device) -> Checks:
    options = rules.adam_options((BETA1, BETA2), EPS, DECAY, decoupled=True)
    for rule in (rules.ADAM, rules.AMSGRAD):
        yield from _kernels(device, rule, options, _adamw_formula)


def adagrad(device: torch.device) -> Checks:
    return _kernels(device, rules.ADAGRAD, rules.adagrad_options(0, EPS, DECAY), _adagrad_formula)


def lamb(device: torch.device) -> Checks:
    options = rules.lamb_options(
        (BETA1, BETA2), EPS, DECAY, 0.01, 10.0, eps_inside_sqrt=False, bias_correction=True
    )
    return _kernels(device, rules.LAMB, options, _lamb_formula)


def lion(device: torch.device) -> Checks:
    yield from _kernels(
        device, rules.LION, rules.lion_options((BETA1, BETA2), DECAY), _lion_formula
    )

    # A quarter of a unit off 1: about a quarter must round down, within five standard deviations.
    row = [torch.ones(2**18, dtype=_BF16).to(device, copy=True) for _ in range(3)]
    options, step = rules.lion_options((BETA1, BETA2), 0), StepOptions(2**-10, rounding_seed=1)
    run_updates([Update(rules.LION, options, step, [[tensor] for tensor in row])])
    share = (row[0].cpu() < 1).double().mean()
    yield Check(
        "stochastic rounding's bias", share, torch.tensor(0.25, dtype=torch.float64), 0.0043
    )


def fused_adam(device: torch.device) -> Checks:
    def call(p: torch.Tensor, g: torch.Tensor, *state: torch.Tensor) -> None:
        lists = [[tensor] for tensor in (g, p, *state)]
        multi_tensor_adam(0, p, lists, LR, BETA1, BETA2, EPS, STEP, 1, 1, DECAY)

    return _op("fused_adam", device, 4, _adamw_formula, call)


def fused_lion(device: torch.device) -> Checks:
    def call(p: torch.Tensor, g: torch.Tensor, m: torch.Tensor) -> None:
        multi_tensor_lion(0, p, [[g], [p], [m]], LR, BETA1, BETA2, STEP, DECAY)

    return _op("fused_lion", device, 3, _lion_formula, call)


def fused_lamb(device: torch.device) -> Checks:
    for dtype in (_F16, _BF16):
        p, g, m, v, copy = _random_row(device, [_F32, dtype, _F32, _F32, dtype])
        expected = _lamb_formula(*_exact([p, g, m, v]))
        fused_lamb_op.lamb(p, copy, m, v, g, LR, BETA1, BETA2, 10, 0.01, EPS, 1, STEP, 1, 1, DECAY)
        name = f"fused_lamb with {str(dtype).removeprefix('torch.')} gradients"
        yield from _compare(name, [[p, g, m, v, copy]], [[*expected, expected[0]]])


def cpu_adam(device: torch.device) -> Checks:
    numbers = 0, STEP, LR, BETA1, BETA2, EPS, DECAY, True
    create_adam(0, LR, BETA1, BETA2, EPS, DECAY, True, False)
    yield from _op("cpu_adam", device, 4, _adamw_formula, lambda *row: adam_update(*numbers, *row))

    p, g, m, v, copy = _random_row(device, [_F32] * 4 + [_BF16])
    before = _exact([p, g, m, v])
    expected = _adamw_formula(*before)
    adam_update_scaled_copy(*numbers, p, g, m, v, 1.0, copy)
    yield from _compare("cpu_adam with a copy", [[p, g, m, v, copy]], [[*expected, expected[0]]])
    adam_rollback(*numbers, p, g, m, v)
    yield from _compare("cpu_adam rolled back", [[p, g, m, v]], [[before[0], *before[2:]]])


def cpu_adagrad(device: torch.device) -> Checks:
    return _op(
        "cpu_adagrad",
        device,
        3,
        _adagrad_formula,
        lambda *row: adagrad_update(0, STEP, LR, EPS, DECAY, *row),
    )


def cpu_lion(device: torch.device) -> Checks:
    return _op(
        "cpu_lion",
        device,
        3,
        _lion_formula,
        lambda *row: lion_update(0, STEP, LR, BETA1, BETA2, DECAY, *row),
    )
