"""DeepSpeed's `cpu_lion` op. Each update passes every hyperparameter, so ids hold no state."""

import torch

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.update import StepOptions
from opkiln.deepspeed._ops import _optimizer_args

__all__ = ["create_lion", "destroy_lion", "lion_update"]


def create_lion(
    optimizer_id: int, lr: float, beta1: float, beta2: float, weight_decay: float, should_log: bool
) -> int:
    rules.lion_options((beta1, beta2), weight_decay)  # This refuses bad values before training.
    return 0


def destroy_lion(optimizer_id: int) -> int:
    return 0


def lion_update(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    params: torch.Tensor,
    grads: torch.Tensor,
    exp_avg: torch.Tensor,
) -> int:
    options = _optimizer_args.cpu_lion_options(beta1, beta2, weight_decay)
    return _optimizer_args.update_on_host(
        rules.LION, options, StepOptions(lr), params, grads, exp_avg
    )
