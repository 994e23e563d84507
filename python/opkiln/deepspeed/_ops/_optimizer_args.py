"""Converts the arguments that DeepSpeed's optimizer ops have in common."""

import functools
from collections.abc import Sequence
from typing import NoReturn, TypeVar

import torch

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.run import run_updates
from opkiln._multi_tensor.update import Rule, StepOptions, Update

_Kept = TypeVar("_Kept")

# The CPU's ops are called many times in a step, with the same hyperparameters.
_adam_options = functools.lru_cache(maxsize=16)(rules.adam_options)
_lion_options = functools.lru_cache(maxsize=16)(rules.lion_options)


class ById(dict[int, _Kept]):
    """What an op keeps for each optimizer. `creator` names its function that makes an id."""

    def __init__(self, creator: str) -> None:
        self._creator = creator

    def __missing__(self, optimizer_id: int) -> NoReturn:
        raise ValueError(f"No optimizer has the id {optimizer_id}; call {self._creator} first.")


def cpu_adam_options(
    is_decoupled: bool,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
) -> bytes:
    """A negative weight decay counts as none."""
    return _adam_options(
        (float(beta1), float(beta2)),
        float(eps),
        max(float(weight_decay), 0.0),
        decoupled=is_decoupled,
        bias_correction=bool(bias_correction),
    )


def cpu_lion_options(beta1: float, beta2: float, weight_decay: float) -> bytes:
    """A negative weight decay counts as none."""
    return _lion_options((float(beta1), float(beta2)), max(float(weight_decay), 0.0))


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
