"""Converts the arguments that DeepSpeed's optimizer ops have in common."""

from collections.abc import Sequence

import torch

from opkiln._multi_tensor.run import run_updates
from opkiln._multi_tensor.update import Rule, StepOptions, Update


def step_number(step: int | torch.Tensor, bias_correction: object) -> int:
    number = int(step)  # The step is a tensor after loading a checkpoint of torch's Adam.
    if bias_correction and number < 1:
        raise ValueError(f"step counts from 1, and cannot be {number}.")
    return max(number, 1)


def columns(tensor_lists: Sequence[Sequence[torch.Tensor]], count: int) -> list[list[torch.Tensor]]:
    """Reorders DeepSpeed's lists, which start with the gradients, to start with the parameters."""
    lengths = [len(tensors) for tensors in tensor_lists]
    if len(lengths) != count or len(set(lengths)) != 1:
        raise ValueError(
            f"tensor_lists must be {count} lists of one length, but has lengths {lengths}."
        )
    grads, params, *state = map(list, tensor_lists)
    return [params, grads, *state]


def the_parameter(row: int) -> str:
    """Names the tensor in an error message, for an op that updates only one."""
    return "the parameter"


def update_on_host(rule: Rule, options: bytes, step: StepOptions, *tensors: torch.Tensor) -> int:
    """Updates one parameter on the CPU, and returns 0, which DeepSpeed's ops give for success."""
    row = [[tensor] for tensor in tensors]
    run_updates([Update(rule, options, step, row, None, the_parameter, host_only=True)])
    return 0
