"""DeepSpeed's `fused_adam` op, for its GPU accelerator and its CPU one."""

from collections.abc import Sequence

import torch

from opkiln.deepspeed import _arguments
from opkiln.ops import _adam, _multi_tensor
from opkiln.ops._update import Step, Update

__all__ = ["multi_tensor_adam"]

_MODE_IS_DECOUPLED = {0: False, 1: True}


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
    del chunk_size, noop_flag  # The first only tunes DeepSpeed's kernel, which ignores the second.
    columns = _arguments.columns(tensor_lists, 4)
    if mode not in _MODE_IS_DECOUPLED:
        raise ValueError(f"mode must be 0 for Adam or 1 for AdamW, not {mode}.")
    options = _adam.options(
        (beta1, beta2),
        epsilon,
        weight_decay,
        decoupled=_MODE_IS_DECOUPLED[mode],
        bias_correction=bool(bias_correction),
    )
    number = _arguments.step_number(step, bias_correction)
    _multi_tensor.run([Update(_adam.ADAM, options, Step(lr, number), columns)])
