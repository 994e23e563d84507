"""Adam and AdamW.

    p -= lr * weight_decay * p    if decoupled, and otherwise    g += weight_decay * p
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g^2
    p -= lr * m / (1 - beta1^step) / (sqrt(v / (1 - beta2^step)) + eps)

AMSGrad divides by the largest `v` so far.
"""

from opkiln.ops import _numbers, _structs
from opkiln.ops._update import Number, Rule

ADAM = Rule("adam", "adam", ("exp_avg", "exp_avg_sq"))
AMSGRAD = Rule("adam", "amsgrad", (*ADAM.state, "max_exp_avg_sq"))

# These two have kernels for the CPU alone, and the second for float32 alone.
ADAM_WITH_COPY = ADAM._replace(copies=("bfloat16", "float32"))
ROLLBACK = ADAM._replace(kernel="adam_rollback")


def options(
    betas: tuple[Number, Number],
    eps: Number,
    weight_decay: Number,
    *,
    decoupled: bool,
    bias_correction: bool = True,
) -> bytes:
    decay = _numbers.on_host("weight_decay", weight_decay)
    return _structs.pack(
        "AdamOptions",
        **_numbers.moment_options(betas, bias_correction),
        eps=_numbers.on_host("eps", eps),
        l2_decay=0.0 if decoupled else decay,
        decoupled_decay=decay if decoupled else 0.0,
    )
