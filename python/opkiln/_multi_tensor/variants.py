"""The dtypes that go together in a row, and the kernel that takes each combination."""

import functools

from opkiln._multi_tensor.update import FIRST_STATE, GRAD, PARAM, Rule

STATE_BY_PARAM = {
    "float32": ("float32", "bfloat16"),
    "float16": ("float16", "float32"),
    "bfloat16": ("bfloat16", "float32"),
}


def _state(rule: Rule, dtypes: tuple[str, ...]) -> str:
    return dtypes[FIRST_STATE if rule.state else PARAM]


def allowed(rule: Rule, dtypes: tuple[str, ...], column: int) -> tuple[str, ...]:
    """Returns what `dtypes[column]` may be, given the parameter's and the first state's."""
    param, state = dtypes[PARAM], _state(rule, dtypes)
    is_master = param == state == "float32"
    if column == PARAM:
        return (param,) if param in STATE_BY_PARAM else (*STATE_BY_PARAM,)
    if column == GRAD:
        return (param, *rule.master_grads) if is_master else (param,)
    if rule.group_size:
        return ("float32",) if rule.holds_scales(column) else ("uint8",)
    if column == FIRST_STATE:
        return STATE_BY_PARAM[param]
    if column < FIRST_STATE + len(rule.state):
        return (state,)
    return rule.copies if is_master else ()


@functools.cache
def kernel_names(
    rule: Rule, dtypes: tuple[str, ...], stochastic: bool
) -> tuple[str | None, str] | None:
    """Returns the measuring kernel's name and the updating one's, or None if there are none."""
    if any(dtype not in allowed(rule, dtypes, column) for column, dtype in enumerate(dtypes)):
        return None
    param, grad, state = dtypes[PARAM], dtypes[GRAD], _state(rule, dtypes)
    if stochastic and param == "float16":
        return None
    stem = param if state == param else f"{param}_state_{state}"
    if stochastic and "bfloat16" in (param, state):
        stem += "_stochastic"

    # Of two passes, only the first reads the gradient and only the second writes the copy.
    with_grad = stem if grad == param else f"{stem}_grad_{grad}"
    copy = "".join(f"_copy_{dtype}" for dtype in dtypes[FIRST_STATE + len(rule.state) :])
    if rule.measuring_kernel is None:
        return None, f"{rule.kernel}_{with_grad}{copy}"
    return f"{rule.measuring_kernel}_{with_grad}", f"{rule.kernel}_{stem}{copy}"
