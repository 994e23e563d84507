"""DeepSpeed's `cpu_adam` op."""

import torch

from opkiln._multi_tensor import rules
from opkiln.deepspeed._ops.cpu_adam.steps import create_adam, destroy_adam, run
from opkiln.deepspeed._ops.cpu_adam.zenflow import (
    zenflow_adam_create,
    zenflow_adam_ctrl_exit,
    zenflow_adam_ctrl_init,
    zenflow_adam_ctrl_size,
    zenflow_adam_destroy,
    zenflow_adam_register_group,
    zenflow_adam_run_worker,
    zenflow_adam_submit,
    zenflow_adam_wait,
)

__all__ = [
    "adam_block_numel",
    "adam_copy_supported",
    "adam_grad_scale_supported",
    "adam_rollback",
    "adam_update",
    "adam_update_scaled",
    "adam_update_scaled_copy",
    "create_adam",
    "destroy_adam",
    "zenflow_adam_create",
    "zenflow_adam_ctrl_exit",
    "zenflow_adam_ctrl_init",
    "zenflow_adam_ctrl_size",
    "zenflow_adam_destroy",
    "zenflow_adam_register_group",
    "zenflow_adam_run_worker",
    "zenflow_adam_submit",
    "zenflow_adam_wait",
]


def adam_update(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    params: torch.Tensor,
    grads: torch.Tensor,
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
) -> int:
    numbers = optimizer_id, step, lr, beta1, beta2, eps, weight_decay, bias_correction
    return run(rules.ADAM, 1.0, *numbers, params, grads, exp_avg, exp_avg_sq)


def adam_update_scaled(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    params: torch.Tensor,
    grads: torch.Tensor,
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
    grad_scale: float,
) -> int:
    """Multiplies the gradient as it reads it."""
    numbers = optimizer_id, step, lr, beta1, beta2, eps, weight_decay, bias_correction
    return run(rules.ADAM, grad_scale, *numbers, params, grads, exp_avg, exp_avg_sq)


def adam_update_scaled_copy(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    params: torch.Tensor,
    grads: torch.Tensor,
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
    grad_scale: float,
    out: torch.Tensor,
) -> int:
    """Also writes the new float32 parameter to `out`, in bfloat16."""
    if out.is_contiguous() and out.numel() == params.numel():
        out = out.view(params.shape)
    numbers = optimizer_id, step, lr, beta1, beta2, eps, weight_decay, bias_correction
    return run(rules.ADAM_WITH_COPY, grad_scale, *numbers, params, grads, exp_avg, exp_avg_sq, out)


def adam_rollback(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    params: torch.Tensor,
    grads: torch.Tensor,
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
) -> int:
    """Undoes the `adam_update` that had these arguments, up to rounding."""
    tensors = params, grads, exp_avg, exp_avg_sq
    if others := {tensor.dtype for tensor in tensors} - {torch.float32}:
        raise TypeError(f"Only a float32 step can be undone: {others.pop()} has rounded it away.")
    if not (beta1 and beta2) or lr * weight_decay == 1:
        raise ValueError("A step with a beta of 0, or lr * weight_decay of 1, cannot be undone.")
    numbers = optimizer_id, step, lr, beta1, beta2, eps, weight_decay, bias_correction
    return run(rules.ROLLBACK, 1.0, *numbers, *tensors)


def adam_grad_scale_supported() -> bool:
    return True


def adam_copy_supported() -> bool:
    return True


def adam_block_numel() -> int:
    """Pieces give the bits of one call wherever they start. These start on a cache line too."""
    return 32
