"""DeepSpeed's `fused_lion` op."""

from collections.abc import Sequence

import torch

from opkiln.deepspeed import _arguments
from opkiln.ops import _lion, _multi_tensor
from opkiln.ops._update import Step, Update

__all__ = ["multi_tensor_lion"]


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
    del chunk_size, noop_flag, step
    options = _lion.options((beta1, beta2), weight_decay)
    _multi_tensor.run([Update(_lion.LION, options, Step(lr), _arguments.columns(tensor_lists, 3))])
