import torch
from torch.optim.optimizer import ParamsT

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.update import Number, Rule
from opkiln.optim import _options
from opkiln.optim._optimizer import FusedOptimizer
from opkiln.optim._options import Extras, Group


class Lion(FusedOptimizer):
    """Steps by the sign of a momentum, with decoupled weight decay.

        p -= lr * (weight_decay * p + sign(beta1 * m + (1 - beta1) * g))
        m = beta2 * m + (1 - beta2) * g

    `max_grad_norm`, `state_dtype`, `stochastic_rounding` and `seed` are as for `AdamW`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        numbers = {"lr": lr, "weight_decay": weight_decay}
        _options.check_not_negative(numbers)
        super().__init__(params, numbers | {"betas": betas, "maximize": maximize})
        self._add_extras(Extras(max_grad_norm, state_dtype, stochastic_rounding, seed))

    def _rule(self, group: Group) -> Rule:
        return rules.LION

    def _rule_options(self, group: Group) -> bytes:
        return rules.lion_options(group["betas"], group["weight_decay"])
