"""Adam with 8-bit moments, in the format of bitsandbytes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.update import Number, Rule
from opkiln.optim import _coded_state, _options
from opkiln.optim._optimizer import FusedOptimizer, Part
from opkiln.optim._options import Extras, Group


def _save_as_bitsandbytes(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for key, entries in saved["state"].items():
        if isinstance(entries, dict) and "step" in entries:
            saved["state"][key] = _coded_state.to_saved(entries)


class _CodedAdam(FusedOptimizer):
    """A parameter's state says which of two rules updates it: the 8-bit one, or `_rule`."""

    _has_state_like_parameters = False

    def _rule(self, group: Group) -> Rule:
        return rules.ADAM_BESIDE_8BIT

    def _rule_options(self, group: Group) -> bytes:
        numbers = group["betas"], group["eps"], group["weight_decay"]
        return rules.adam_options(*numbers, decoupled=True)

    def _new_state(self, group: Group, param: torch.Tensor, dtype: torch.dtype) -> dict[str, Any]:
        if group["state_dtype"] is None and _coded_state.suits(param):
            return _coded_state.new(param)
        return super()._new_state(group, param, group["state_dtype"] or torch.float32)

    def _loaded_state(
        self, name: str, saved: Mapping[str, Any], param: torch.Tensor, group: Group, is_ours: bool
    ) -> dict[str, Any]:
        entries = _coded_state.unnested(saved)
        if "absmax1" in entries:
            return _coded_state.from_saved(name, entries, param)
        group = group | {"state_dtype": group["state_dtype"] or torch.float32}
        return super()._loaded_state(name, entries, param, group, is_ours)

    def _parts(self, group: Group) -> list[Part]:
        params = group["params"]
        wide, coded = positions = list[int](), list[int]()
        for at, param in enumerate(params):
            positions[_coded_state.is_coded(self.state.get(param))].append(at)
        pairs = (self._rule(group), wide), (rules.ADAM_8BIT, coded)
        return [Part(rule, [params[at] for at in chosen], chosen) for rule, chosen in pairs]

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """Returns the optimizer's state and options, in a form that bitsandbytes can load.

        Returns:
            A dict of `"state"` and `"param_groups"`. Each `step` is an integer, so the call waits
            for the GPU. The codes are the optimizer's own tensors, and their scales are copies.
        """
        with self.register_state_dict_post_hook(_save_as_bitsandbytes, prepend=True):
            saved: dict[str, Any] = super().state_dict()
        return saved


class AdamW8bit(_CodedAdam):
    """AdamW with both moments in 8 bits, which takes a quarter of the memory of float32 state.

        p -= lr * weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p -= lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)

    Each step uses the new moments in float32, and then stores each as one of 256 levels, times a
    scale that 256 neighbouring elements share. The format is that of bitsandbytes' class of this
    name, and state dicts pass both ways. A parameter of fewer than 4,096 elements keeps float32
    moments, as does a `DTensor` whose shards are not equal runs of whole groups.

    Args:
        params: An iterable of parameters, or of dicts that each define a parameter group. A group
            may override any option below.
        lr: The learning rate: a number, or a tensor of one element. To change the rate between
            replays of a captured graph, make it a tensor on the GPU.
        betas: `(beta1, beta2)`, the decay rates of `m` and `v`. Each is at least 0 and less than 1.
        eps: Added to the denominator.
        weight_decay: The decoupled weight decay, which shrinks the parameter directly.
        maximize: Negates the gradients, to maximize the objective.
        max_grad_norm: As in `AdamW`.
        state_dtype: None for 8 bits. With `torch.float32` or `torch.bfloat16`, the moments are kept
            in that dtype, which suits a group of embeddings.
        stochastic_rounding: Rounds bfloat16 parameters, and any bfloat16 state, as in `AdamW`.
        seed: As in `AdamW`.

    Raises:
        TypeError: As in `AdamW`.
        ValueError: As in `AdamW`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        numbers = _options.not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        super().__init__(params, numbers | {"betas": betas, "maximize": maximize})
        self._add_extras(Extras(max_grad_norm, state_dtype, stochastic_rounding, seed))


class Adam8bit(_CodedAdam):
    """`AdamW8bit` with no weight decay by default.

    As in bitsandbytes' class of this name, and unlike in `Adam`, any weight decay is decoupled.

    Args:
        params: As in `AdamW8bit`.
        lr: As in `AdamW8bit`.
        betas: As in `AdamW8bit`.
        eps: As in `AdamW8bit`.
        weight_decay: As in `AdamW8bit`.
        maximize: As in `AdamW8bit`.
        max_grad_norm: As in `AdamW8bit`.
        state_dtype: As in `AdamW8bit`.
        stochastic_rounding: As in `AdamW8bit`.
        seed: As in `AdamW8bit`.

    Raises:
        TypeError: As in `AdamW`.
        ValueError: As in `AdamW`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        numbers = _options.not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        super().__init__(params, numbers | {"betas": betas, "maximize": maximize})
        self._add_extras(Extras(max_grad_norm, state_dtype, stochastic_rounding, seed))
