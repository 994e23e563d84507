"""Adagrad.

g += weight_decay * p
sum += g^2
p -= lr / (1 + (step - 1) * lr_decay) * g / (sqrt(sum) + eps)
"""

from opkiln.ops import _numbers, _structs
from opkiln.ops._update import Number, Rule

ADAGRAD = Rule("adagrad", "adagrad", ("sum",))


def options(lr_decay: Number, eps: Number, weight_decay: Number) -> bytes:
    return _structs.pack(
        "AdagradOptions",
        lr_decay=_numbers.on_host("lr_decay", lr_decay),
        eps=_numbers.on_host("eps", eps),
        weight_decay=_numbers.on_host("weight_decay", weight_decay),
    )
