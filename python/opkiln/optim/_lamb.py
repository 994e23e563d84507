import torch
from torch.optim.optimizer import ParamsT

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.update import Number, Rule
from opkiln.optim import _options
from opkiln.optim._optimizer import FusedOptimizer
from opkiln.optim._options import Extras, Group


class Lamb(FusedOptimizer):
    """Adam with each parameter's step scaled to its norm. The rule is DeepSpeed's `FusedLamb`.

        u = m / (sqrt(v) + eps) + weight_decay * p
        ratio = clamp(norm(p) / norm(u), min_coeff, max_coeff), or 1 if either norm is zero
        p -= lr * sqrt(1 - beta2^step) / (1 - beta1^step) * ratio * u

    `max_grad_norm`, `state_dtype`, `stochastic_rounding` and `seed` are as for `AdamW`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        min_coeff: float = 0.01,
        max_coeff: float = 10.0,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        numbers = {
            "lr": lr,
            "eps": eps,
            "weight_decay": weight_decay,
            "min_coeff": min_coeff,
            "max_coeff": max_coeff,
        }
        _options.check_not_negative(numbers)
        flags = {
            "bias_correction": bias_correction,
            "eps_inside_sqrt": eps_inside_sqrt,
            "maximize": maximize,
        }
        super().__init__(params, numbers | {"betas": betas} | flags)
        self._add_extras(Extras(max_grad_norm, state_dtype, stochastic_rounding, seed))

    def _rule(self, group: Group) -> Rule:
        return rules.LAMB

    def _rule_options(self, group: Group) -> bytes:
        return rules.lamb_options(
            group["betas"],
            group["eps"],
            group["weight_decay"],
            group["min_coeff"],
            group["max_coeff"],
            eps_inside_sqrt=group["eps_inside_sqrt"],
            bias_correction=group["bias_correction"],
        )
