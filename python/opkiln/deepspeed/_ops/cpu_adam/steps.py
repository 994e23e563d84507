"""The updates of DeepSpeed's `cpu_adam` op."""

import functools

import torch

from opkiln._multi_tensor import rules
from opkiln._multi_tensor.update import Rule, StepOptions
from opkiln.deepspeed._ops import _optimizer_args

# All that an id stands for. Bias correction comes from the step's number, never from earlier calls.
_is_decoupled: dict[int, bool] = {}
# DeepSpeedCPUAdam calls once for every tensor, with the same numbers.
_options = functools.lru_cache(maxsize=16)(rules.adam_options)


def create_adam(
    optimizer_id: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    adamw_mode: bool,
    should_log: bool,
) -> int:
    _is_decoupled[optimizer_id] = bool(adamw_mode)
    return 0


def destroy_adam(optimizer_id: int) -> int:
    _is_decoupled.pop(optimizer_id, None)
    return 0


def run(
    rule: Rule,
    grad_scale: float,
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    *tensors: torch.Tensor,
) -> int:
    """After `grad_scale`, the arguments are those of `adam_update`."""
    if optimizer_id not in _is_decoupled:
        raise ValueError(f"No optimizer has the id {optimizer_id}; call create_adam first.")
    options = _options(
        (float(beta1), float(beta2)),
        float(eps),
        max(float(weight_decay), 0.0),
        decoupled=_is_decoupled[optimizer_id],
        bias_correction=bool(bias_correction),
    )
    common = StepOptions(lr, _optimizer_args.step_number(step, bias_correction), float(grad_scale))
    return _optimizer_args.update_on_host(rule, options, common, *tensors)
