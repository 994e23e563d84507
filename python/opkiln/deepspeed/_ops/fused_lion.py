"""DeepSpeed's `fused_lion` op: Lion, over many tensors in one call."""

from collections.abc import Sequence

import torch

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.run import run_updates
from opkiln._multi_tensor.update import StepOptions, Update
from opkiln.deepspeed._ops import _optimizer_args

__all__ = ["multi_tensor_lion"]

STATE = rules.LION.state


def update(
    tensor_lists: Sequence[Sequence[torch.Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    step: int,
    weight_decay: float,
) -> Update:
    del step
    options = rules.lion_options((beta1, beta2), weight_decay)
    return Update(rules.LION, options, StepOptions(lr), _optimizer_args.columns(tensor_lists, 3))


def multi_tensor_lion(
    chunk_size: int,
    noop_flag: torch.Tensor,
    tensor_lists: Sequence[Sequence[torch.Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    step: int,
    weight_decay: float,
) -> None:
    """Takes one step. `tensor_lists` holds gradients, parameters and momenta."""
    del chunk_size, noop_flag
    run_updates([update(tensor_lists, lr, beta1, beta2, step, weight_decay)])
