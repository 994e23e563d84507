"""DeepSpeed's `cpu_adagrad` op. Each update passes every hyperparameter, so ids hold no state."""

import torch

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.update import StepOptions
from opkiln.deepspeed._ops import _optimizer_args

__all__ = ["adagrad_update", "create_adagrad", "destroy_adagrad"]

_RULE = rules.ADAGRAD._replace(state=("exp_avg_sq",))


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
    options = rules.adagrad_options(0.0, float(eps), max(float(weight_decay), 0.0))
    return _optimizer_args.update_on_host(
        _RULE, options, StepOptions(lr), params, grads, exp_avg_sq
    )
