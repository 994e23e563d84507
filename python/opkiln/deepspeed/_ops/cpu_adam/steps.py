"""The optimizer ids and the update that `cpu_adam` and its ZenFlow worker share."""

import torch

from opkiln._multi_tensor.update import Rule, StepOptions
from opkiln.deepspeed._ops import _optimizer_args

# An id records only whether its optimizer is AdamW. Bias correction is computed from the step
# number, never from earlier calls.
_is_decoupled = _optimizer_args.ById[bool]("create_adam")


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
    if _is_decoupled:  # At exit, Python may clear this module before it deletes the optimizer.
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
    """Applies `rule` to one parameter. The arguments after `grad_scale` are `adam_update`'s."""
    options = _optimizer_args.cpu_adam_options(
        _is_decoupled[optimizer_id], beta1, beta2, eps, weight_decay, bias_correction
    )
    common = StepOptions(lr, _optimizer_args.step_number(step, bias_correction), float(grad_scale))
    return _optimizer_args.update_on_host(rule, options, common, *tensors)
