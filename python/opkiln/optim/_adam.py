from collections.abc import Sequence

import torch
from torch.optim.optimizer import ParamsT

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.update import Number, Rule
from opkiln.optim._optimizer import FusedOptimizer
from opkiln.optim._options import Extras, Group


class _AdamStep(FusedOptimizer):
    def _rule(self, group: Group) -> Rule:
        return rules.AMSGRAD if group["amsgrad"] else rules.ADAM

    def _rule_options(self, group: Group) -> bytes:
        return rules.adam_options(
            group["betas"],
            group["eps"],
            group["weight_decay"],
            # Older torch has no such key, and tells the two apart by class.
            decoupled=group.get("decoupled_weight_decay", isinstance(self, torch.optim.AdamW)),
            # The state dicts of DeepSpeed's Adams have this one.
            bias_correction=group.get("bias_correction", True),
        )


class Adam(_AdamStep, torch.optim.Adam):
    """`torch.optim.Adam`, as `AdamW` is `torch.optim.AdamW`."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            **({"decoupled_weight_decay": True} if decoupled_weight_decay else {}),
        )  # New in torch 2.7.
        self._add_extras(Extras(max_grad_norm, state_dtype, stochastic_rounding, seed))


class AdamW(_AdamStep, torch.optim.AdamW):
    """`torch.optim.AdamW` for GPU and CPU parameters in float32, float16 or bfloat16.

    It takes the same arguments and exchanges state dicts with it. Every step is fused and can be
    captured in a graph, whatever `foreach`, `fused` and `capturable` say.

    Args:
        max_grad_norm: Scales the gradients as they are read, so that their global norm is at most
            this. `.grad` does not change.
        state_dtype: `torch.float32` or `torch.bfloat16`. By default, each parameter's own.
        stochastic_rounding: Rounds bfloat16 parameters and state up or down at random, without
            bias, so that updates too small for bfloat16 still add up.
        seed: For that rounding. All ranks should have the same.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )
        self._add_extras(Extras(max_grad_norm, state_dtype, stochastic_rounding, seed))

    def _check_saved_rule(self, groups: Sequence[Group]) -> None:
        if any(g["weight_decay"] and not g.get("decoupled_weight_decay", True) for g in groups):
            raise ValueError(
                "The state dict is Adam's, whose weight decay is not AdamW's. Load it into Adam, "
                "or set decoupled_weight_decay in its groups to change the rule."
            )
