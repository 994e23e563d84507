import torch
from torch.optim.optimizer import ParamsT

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.update import Number, Rule
from opkiln.optim import _options
from opkiln.optim._optimizer import FusedOptimizer
from opkiln.optim._options import Extras, Group


# No subclass of torch's: ZeRO replaces every one of those with torch's own.
class Adagrad(FusedOptimizer):
    """Takes the arguments of `torch.optim.Adagrad`, and exchanges state dicts with it.

    `max_grad_norm`, `state_dtype`, `stochastic_rounding` and `seed` are as for `AdamW`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        numbers = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
        }
        _options.check_not_negative(numbers)
        flags = {
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, numbers | flags)
        self._add_extras(Extras(max_grad_norm, state_dtype, stochastic_rounding, seed))

    def _rule(self, group: Group) -> Rule:
        return rules.ADAGRAD

    def _rule_options(self, group: Group) -> bytes:
        return rules.adagrad_options(group["lr_decay"], group["eps"], group["weight_decay"])

    def _initial_state(self, group: Group) -> float:
        return float(group["initial_accumulator_value"])
