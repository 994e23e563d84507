"""DeepSpeed's `fused_adam` op, for its GPU accelerator and its CPU one."""

from collections.abc import Sequence

import torch

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.run import run_updates
from opkiln._multi_tensor.update import StepOptions, Update
from opkiln.deepspeed._ops import _optimizer_args

__all__ = ["multi_tensor_adam"]

_MODE_IS_DECOUPLED = {0: False, 1: True}
STATE = rules.ADAM.state


def update(
    tensor_lists: Sequence[Sequence[torch.Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> Update:
    columns = _optimizer_args.columns(tensor_lists, 4)
    if mode not in _MODE_IS_DECOUPLED:
        raise ValueError(f"mode must be 0 for Adam or 1 for AdamW, not {mode}.")
    options = rules.adam_options(
        (beta1, beta2),
        epsilon,
        weight_decay,
        decoupled=_MODE_IS_DECOUPLED[mode],
        bias_correction=bool(bias_correction),
    )
    number = _optimizer_args.step_number(step, bias_correction)
    return Update(rules.ADAM, options, StepOptions(lr, number), columns)


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: torch.Tensor,
    tensor_lists: Sequence[Sequence[torch.Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Takes one step. `tensor_lists` holds gradients, parameters, and first and second moments."""
    del chunk_size, noop_flag  # DeepSpeed's kernel is only tuned by one, and ignores the other.
    options = lr, beta1, beta2, epsilon, step, mode, bias_correction, weight_decay
    run_updates([update(tensor_lists, *options)])
