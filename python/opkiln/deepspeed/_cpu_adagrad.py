"""DeepSpeed's `cpu_adagrad` op. Each update brings all its numbers, so an id stands for nothing."""

import torch

from opkiln.deepspeed import _arguments
from opkiln.ops import _adagrad
from opkiln.ops._update import Step

__all__ = ["adagrad_update", "create_adagrad", "destroy_adagrad"]

_RULE = _adagrad.ADAGRAD._replace(state=("exp_avg_sq",))


def create_adagrad(
    optimizer_id: int, lr: float, eps: float, weight_decay: float, should_log: bool
) -> int:
    return 0


def destroy_adagrad(optimizer_id: int) -> int:
    return 0


def adagrad_update(
    optimizer_id: int,
    step: int,
    lr: float,
    eps: float,
    weight_decay: float,
    params: torch.Tensor,
    grads: torch.Tensor,
    exp_avg_sq: torch.Tensor,
) -> int:
    options = _adagrad.options(0.0, float(eps), max(float(weight_decay), 0.0))
    return _arguments.update_on_host(_RULE, options, Step(lr), params, grads, exp_avg_sq)
