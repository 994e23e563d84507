"""The optimizers' update rules, and the hyperparameters that their kernels take.

Hyperparameters are checked at every step, as schedulers change them.
"""

import math
from typing import Any

import torch

from opkiln import _placement
from opkiln._core import structs
from opkiln._multi_tensor.update import Number, Rule

ADAM = Rule("adam", "adam", ("exp_avg", "exp_avg_sq"))
AMSGRAD = Rule("adam", "amsgrad", (*ADAM.state, "max_exp_avg_sq"))

# ADAM_WITH_COPY and ROLLBACK have kernels only for the CPU, and ROLLBACK none for float16 state.
ADAM_WITH_COPY = ADAM._replace(copies=("bfloat16", "float32"))
ROLLBACK = ADAM._replace(kernel="adam_rollback")

# These two name their state as bitsandbytes does.
ADAM_8BIT = Rule("adam8bit", "adam8bit", ("state1", "state2", "absmax"), group_size=256)
ADAM_BESIDE_8BIT = ADAM._replace(state=ADAM_8BIT.state[:2])

ADAGRAD = Rule("adagrad", "adagrad", ("sum",))

LAMB = Rule(
    "lamb",
    "lamb_apply",
    ("exp_avg", "exp_avg_sq"),
    measuring_kernel="lamb_moments",
    master_grads=("float16", "bfloat16"),
    copies=("float16", "bfloat16"),
)

LION = Rule("lion", "lion", ("exp_avg",))

# ACCUMULATE adds a 16-bit gradient to a sum, on the CPU. Its empty struct of options takes a byte.
ACCUMULATE = Rule("adam", "accumulate", ())
NO_OPTIONS = bytes(1)


def in_two_passes(rule: Rule) -> tuple[Rule, Rule]:
    """Returns the preview of ADAM or LION, and its step. Both take 16-bit gradients on the CPU."""
    step = rule._replace(master_grads=("float16", "bfloat16"))
    name = f"{rule.kernel}_preview"
    return step._replace(kernel=name, copies=step.master_grads, is_preview=True), step


def as_float(name: str, value: Any) -> float:
    """Takes one number of any type, or its text, which is how YAML 1.1 reads `1e-8`."""
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} must be one number, not {value!r}.") from None


def _on_host(name: str, value: Number) -> float:
    if isinstance(value, torch.Tensor) and _placement.placement(value) is not None:
        raise ValueError(f"{name} must be a number: reading it from the GPU would stall each step.")
    return as_float(name, value)


def checked_betas(values: tuple[Number, Number]) -> tuple[float, float]:
    try:
        first, second = values
    except (TypeError, ValueError):
        raise ValueError(f"betas must be two numbers, not {values!r}.") from None
    pair = _on_host("beta1", first), _on_host("beta2", second)
    for name, beta in zip(("beta1", "beta2"), pair, strict=True):
        if not 0.0 <= beta < 1.0:
            raise ValueError(f"{name} must be at least 0 and less than 1, not {beta}.")
    return pair


def _moment_options(values: tuple[Number, Number], bias_correction: bool) -> dict[str, float]:
    """Returns the fields of a MomentOptions."""
    beta1, beta2 = checked_betas(values)

    def log(beta: float) -> float:
        return math.log(beta) if bias_correction and beta > 0.0 else -math.inf

    return {
        "beta2": beta2,
        "one_minus_beta1": 1.0 - beta1,
        "one_minus_beta2": 1.0 - beta2,
        "log_beta1": log(beta1),
        "log_beta2": log(beta2),
    }


def adam_options(
    betas: tuple[Number, Number],
    eps: Number,
    weight_decay: Number,
    *,
    decoupled: bool,
    bias_correction: bool = True,
) -> bytes:
    """Checks and packs AdamOptions. `decoupled` chooses AdamW's weight decay over Adam's."""
    decay = _on_host("weight_decay", weight_decay)
    return structs.pack(
        "AdamOptions",
        **_moment_options(betas, bias_correction),
        eps=_on_host("eps", eps),
        l2_decay=0.0 if decoupled else decay,
        decoupled_decay=decay if decoupled else 0.0,
    )


def adagrad_options(lr_decay: Number, eps: Number, weight_decay: Number) -> bytes:
    """Checks and packs AdagradOptions, for the formula in `opkiln.optim.Adagrad`."""
    return structs.pack(
        "AdagradOptions",
        lr_decay=_on_host("lr_decay", lr_decay),
        eps=_on_host("eps", eps),
        weight_decay=_on_host("weight_decay", weight_decay),
    )


def lamb_options(
    betas: tuple[Number, Number],
    eps: Number,
    weight_decay: Number,
    min_coeff: float,
    max_coeff: float,
    *,
    eps_inside_sqrt: bool,
    bias_correction: bool,
) -> bytes:
    """Checks and packs LambOptions, for the formula in `opkiln.optim.Lamb`."""
    min_coeff, max_coeff = as_float("min_coeff", min_coeff), as_float("max_coeff", max_coeff)
    if not min_coeff <= max_coeff:
        raise ValueError(f"min_coeff ({min_coeff}) must be at most max_coeff ({max_coeff}).")
    eps = _on_host("eps", eps)
    return structs.pack(
        "LambOptions",
        **_moment_options(betas, bias_correction),
        eps_inside_root=eps if eps_inside_sqrt else 0.0,
        eps_outside_root=0.0 if eps_inside_sqrt else eps,
        weight_decay=_on_host("weight_decay", weight_decay),
        min_ratio=min_coeff,
        max_ratio=max_coeff,
    )


def lion_options(betas: tuple[Number, Number], weight_decay: Number) -> bytes:
    """Checks and packs LionOptions, for the formula in `opkiln.optim.Lion`."""
    beta1, beta2 = checked_betas(betas)
    return structs.pack(
        "LionOptions",
        one_minus_beta1=1.0 - beta1,
        one_minus_beta2=1.0 - beta2,
        weight_decay=_on_host("weight_decay", weight_decay),
    )
