"""LAMB as DeepSpeed defines it, with bias correction on the rate and not on the moments.

m and v as in Adam
u = m / (sqrt(v) + eps) + weight_decay * p
ratio = clamp(norm(p) / norm(u), min_coeff, max_coeff), or 1 if either norm is zero
p -= lr * sqrt(1 - beta2^step) / (1 - beta1^step) * ratio * u
"""

from opkiln.ops import _numbers, _structs
from opkiln.ops._update import Number, Rule

LAMB = Rule(
    "lamb",
    "lamb_apply",
    ("exp_avg", "exp_avg_sq"),
    measuring_kernel="lamb_moments",
    master_grads=("float16", "bfloat16"),
    copies=("float16", "bfloat16"),
)


def options(
    betas: tuple[Number, Number],
    eps: Number,
    weight_decay: Number,
    min_coeff: float,
    max_coeff: float,
    *,
    eps_inside_sqrt: bool,
    bias_correction: bool,
) -> bytes:
    if not min_coeff <= max_coeff:
        raise ValueError(f"min_coeff ({min_coeff}) must be at most max_coeff ({max_coeff}).")
    eps = _numbers.on_host("eps", eps)
    return _structs.pack(
        "LambOptions",
        **_numbers.moment_options(betas, bias_correction),
        eps_inside_root=eps if eps_inside_sqrt else 0.0,
        eps_outside_root=0.0 if eps_inside_sqrt else eps,
        weight_decay=_numbers.on_host("weight_decay", weight_decay),
        min_ratio=min_coeff,
        max_ratio=max_coeff,
    )
