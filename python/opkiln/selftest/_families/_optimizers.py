"""What the checks of the optimizers share.

Tensors are made on the host and only copied, so none of torch's own GPU kernels is involved.
"""

from collections.abc import Callable, Sequence

import torch

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.run import run_updates
from opkiln._multi_tensor.update import Rule, StepOptions, Update
from opkiln.selftest._check import Check, Checks

Tensors = list[torch.Tensor]  # A parameter, its gradient and its state.
Formula = Callable[..., Tensors]  # Returns the parameter and its state.

LR, BETA1, BETA2, EPS, DECAY, STEP = 0.125, 0.75, 0.875, 1e-3, 0.25, 3
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The parameter's dtype, the state's, and whether rounding is stochastic.
_FORMATS = [(F32, F32, False), (F16, F16, False), (F16, F32, False)] + [
    (*pair, stochastic)
    for pair in ((BF16, BF16), (BF16, F32), (F32, BF16))
    for stochastic in (False, True)
]
# The sizes and offsets cover many blocks, ragged ends, an empty tensor, and an unaligned start.
_LAYOUTS = [(70_000, 0), (2049, 0), (0, 0), (1, 0), (4100, 1)]


def adamw_formula(
    p: torch.Tensor, g: torch.Tensor, m: torch.Tensor, v: torch.Tensor, *largest: torch.Tensor
) -> Tensors:
    m, v = BETA1 * m + (1 - BETA1) * g, BETA2 * v + (1 - BETA2) * g * g
    state = [m, v, *(each.maximum(v) for each in largest)]
    direction = m / (1 - BETA1**STEP) / ((state[-1] / (1 - BETA2**STEP)).sqrt() + EPS)
    return [p - LR * (direction + DECAY * p), *state]


def random_tensors(
    device: torch.device, dtypes: Sequence[torch.dtype], size: int = 5000, offset: int = 0
) -> Tensors:
    """Gradients are multiples of 1/2 and state is odd in 1/32, so Lion's sign is never close."""
    param, grad = torch.randn(size + offset), torch.randint(-8, 9, [size + offset]) / 2
    state = [(2 * torch.randint(8, 32, grad.shape) + 1) / 32 for _ in dtypes[2:]]
    pairs = zip([param, grad, *state], dtypes, strict=True)
    return [values.to(dtype).to(device, copy=True)[offset:] for values, dtype in pairs]


def in_float64(row: Tensors) -> Tensors:
    return [tensor.cpu().double() for tensor in row]


def compare(
    name: str,
    rows: Sequence[Tensors],
    expected: Sequence[Tensors],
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
        if stochastic and actual.dtype == BF16:  # Rounding may take the farther neighbour.
            slack += torch.finfo(BF16).eps / 2 * want.abs()
        if through_state and column == 0:  # LAMB steps along its moments as they were stored.
            slack += 4 * LR * torch.finfo(rows[0][2].dtype).eps * want.abs().max()
        yield Check(f"{name}, {f'state {column}' if column else 'parameter'}", actual, want, slack)


def check_kernels(device: torch.device, rule: Rule, options: bytes, formula: Formula) -> Checks:
    for dtype, state_dtype, stochastic in _FORMATS:
        dtypes = [dtype, dtype, *[state_dtype] * len(rule.state)]
        rows = [random_tensors(device, dtypes, *layout) for layout in _LAYOUTS]
        before = [in_float64(row) for row in rows]
        limit = torch.cat([grad for _, grad, *_ in before]).norm().item() / 2
        counts = torch.full([len(rows)], STEP - 1.0).to(device, copy=True)
        step = StepOptions(LR, max_grad_norm=limit, rounding_seed=1 if stochastic else None)
        columns = [list(column) for column in zip(*rows, strict=True)]
        run_updates([Update(rule, options, step, columns, list(counts.unbind()))])

        expected = [formula(param, grad / 2, *state) for param, grad, *state in before]
        name = f"{rule.kernel} {dtype} with {state_dtype} state{', stochastic' * stochastic}"
        yield from compare(
            name.replace("torch.", ""),
            rows,
            expected,
            stochastic=stochastic,
            through_state=rule is rules.LAMB,
        )


def check_reflow(
    name: str,
    device: torch.device,
    states: int,
    formula: Formula,
    preview: Callable[..., object],
    commit: Callable[..., object],
) -> Checks:
    """Each pass takes the tensors, and then the loss scale. The preview's last is its output."""
    for dtype in (F16, BF16):
        *row, early = random_tensors(device, [F32, dtype, *[F32] * states, dtype], 70_000, 1)
        param, grad, *state = in_float64(row)
        preview(*row, early, 2.0)
        commit(*row, 2.0)
        label = f"{name} {dtype}".replace("torch.", "")
        yield from compare(label, [row], [formula(param, grad / 2, *state)])
        is_same = torch.tensor(torch.equal(early, row[0].to(dtype))).float()
        yield Check(f"{label}, early weights", is_same, torch.ones(()).double())


def check_op(
    name: str, device: torch.device, tensors: int, formula: Formula, call: Callable[..., object]
) -> Checks:
    row = random_tensors(device, [F32] * tensors)
    expected = formula(*in_float64(row))
    call(*row)
    return compare(name, [row], [expected])
