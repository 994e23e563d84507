"""Lion.

p -= lr * (weight_decay * p + sign(beta1 * m + (1 - beta1) * g))
m = beta2 * m + (1 - beta2) * g
"""

from opkiln.ops import _numbers, _structs
from opkiln.ops._update import Number, Rule

LION = Rule("lion", "lion", ("exp_avg",))


def options(betas: tuple[Number, Number], weight_decay: Number) -> bytes:
    beta1, beta2 = _numbers.betas(betas)
    return _structs.pack(
        "LionOptions",
        one_minus_beta1=1.0 - beta1,
        one_minus_beta2=1.0 - beta2,
        weight_decay=_numbers.on_host("weight_decay", weight_decay),
    )
