"""The optimizers' update rules, and the hyperparameters that their kernels take.

Hyperparameters are checked at every step, as schedulers change them.
"""

import math

import torch

from opkiln import _placement
from opkiln._core import launch
from opkiln._multi_tensor.update import Number, Rule


def _on_host(name: str, value: Number) -> float:
    if isinstance(value, torch.Tensor) and _placement.placement(value) is not None:
        raise ValueError(f"{name} must be a number: reading it from the GPU would stall each step.")
    return float(value)


def _checked_betas(values: tuple[Number, Number]) -> tuple[float, float]:
    if len(values) != 2:
        raise ValueError(f"betas must be two numbers, not {values}.")
    pair = _on_host("beta1", values[0]), _on_host("beta2", values[1])
    for name, beta in zip(("beta1", "beta2"), pair, strict=True):
        if not 0.0 <= beta < 1.0:
            raise ValueError(f"{name} must be at least 0 and less than 1, not {beta}.")
    return pair


def _moment_options(values: tuple[Number, Number], bias_correction: bool) -> dict[str, float]:
    """Returns the fields of a MomentOptions."""
    beta1, beta2 = _checked_betas(values)

    def log(beta: float) -> float:
        return math.log(beta) if bias_correction and beta > 0.0 else -math.inf

    return {
        "beta2": beta2,
        "one_minus_beta1": 1.0 - beta1,
        "one_minus_beta2": 1.0 - beta2,
        "log_beta1": log(beta1),
        "log_beta2": log(beta2),
    }


ADAM = Rule("adam", "adam", ("exp_avg", "exp_avg_sq"))
AMSGRAD = Rule("adam", "amsgrad", (*ADAM.state, "max_exp_avg_sq"))

# These two have kernels for the CPU alone, and the second for float32 alone.
ADAM_WITH_COPY = ADAM._replace(copies=("bfloat16", "float32"))
ROLLBACK = ADAM._replace(kernel="adam_rollback")


def adam_options(
    betas: tuple[Number, Number],
    eps: Number,
    weight_decay: Number,
    *,
    decoupled: bool,
    bias_correction: bool = True,
) -> bytes:
    """Adam and AdamW.

        p -= lr * weight_decay * p    if decoupled, and otherwise    g += weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p -= lr * m / (1 - beta1^step) / (sqrt(v / (1 - beta2^step)) + eps)

    AMSGrad divides by the largest `v` so far.
    """
    decay = _on_host("weight_decay", weight_decay)
    return launch.pack(
        "AdamOptions",
        **_moment_options(betas, bias_correction),
        eps=_on_host("eps", eps),
        l2_decay=0.0 if decoupled else decay,
        decoupled_decay=decay if decoupled else 0.0,
    )


ADAGRAD = Rule("adagrad", "adagrad", ("sum",))


def adagrad_options(lr_decay: Number, eps: Number, weight_decay: Number) -> bytes:
    """Adagrad.

    g += weight_decay * p
    sum += g^2
    p -= lr / (1 + (step - 1) * lr_decay) * g / (sqrt(sum) + eps)
    """
    return launch.pack(
        "AdagradOptions",
        lr_decay=_on_host("lr_decay", lr_decay),
        eps=_on_host("eps", eps),
        weight_decay=_on_host("weight_decay", weight_decay),
    )


LAMB = Rule(
    "lamb",
    "lamb_apply",
    ("exp_avg", "exp_avg_sq"),
    measuring_kernel="lamb_moments",
    master_grads=("float16", "bfloat16"),
    copies=("float16", "bfloat16"),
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
    """LAMB as DeepSpeed defines it, with bias correction on the rate and not on the moments.

    m and v as in Adam
    u = m / (sqrt(v) + eps) + weight_decay * p
    ratio = clamp(norm(p) / norm(u), min_coeff, max_coeff), or 1 if either norm is zero
    p -= lr * sqrt(1 - beta2^step) / (1 - beta1^step) * ratio * u
    """
    if not min_coeff <= max_coeff:
        raise ValueError(f"min_coeff ({min_coeff}) must be at most max_coeff ({max_coeff}).")
    eps = _on_host("eps", eps)
    return launch.pack(
        "LambOptions",
        **_moment_options(betas, bias_correction),
        eps_inside_root=eps if eps_inside_sqrt else 0.0,
        eps_outside_root=0.0 if eps_inside_sqrt else eps,
        weight_decay=_on_host("weight_decay", weight_decay),
        min_ratio=min_coeff,
        max_ratio=max_coeff,
    )


LION = Rule("lion", "lion", ("exp_avg",))


def lion_options(betas: tuple[Number, Number], weight_decay: Number) -> bytes:
    """Lion.

    p -= lr * (weight_decay * p + sign(beta1 * m + (1 - beta1) * g))
    m = beta2 * m + (1 - beta2) * g
    """
    beta1, beta2 = _checked_betas(betas)
    return launch.pack(
        "LionOptions",
        one_minus_beta1=1.0 - beta1,
        one_minus_beta2=1.0 - beta2,
        weight_decay=_on_host("weight_decay", weight_decay),
    )
