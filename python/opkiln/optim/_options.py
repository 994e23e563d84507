"""The options that all of opkiln's optimizers add to a parameter group."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

Group = dict[str, Any]


class Extras(NamedTuple):
    max_grad_norm: float | None
    state_dtype: torch.dtype | None
    stochastic_rounding: bool
    seed: int


def check(group: Group) -> None:
    if group.get("differentiable"):
        raise ValueError(
            "differentiable=True needs torch.optim: autograd cannot see into a kernel."
        )
    limit = group["max_grad_norm"]
    if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
        raise ValueError(f"max_grad_norm must be a positive number or None, not {limit!r}.")
    dtype = group["state_dtype"]
    if dtype not in (None, torch.float32, torch.bfloat16):
        reason = ": in float16, the square of a small gradient underflows" * (dtype == torch.half)
        raise ValueError(
            f"state_dtype must be torch.float32, torch.bfloat16 or None, not {dtype!r}{reason}."
        )
    seed = group["seed"]
    if not (isinstance(seed, int) and 0 <= seed < 2**64):
        raise ValueError(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r}.")


def check_not_negative(numbers: Group) -> None:
    for name, value in numbers.items():
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise ValueError(f"{name} must have one element, not {value.numel()}.")
        if not value >= 0:
            raise ValueError(f"{name} must be at least 0, not {value}.")


def max_grad_norm(groups: Sequence[Group]) -> float | None:
    """Zero turns clipping off, as it does in DeepSpeed's and the Hugging Face Trainer's options."""
    limits = {group["max_grad_norm"] or None for group in groups}
    if len(limits) > 1:
        raise ValueError(
            "max_grad_norm limits the norm of all the optimizer's gradients, so every group must "
            f"have the same, not {[group['max_grad_norm'] for group in groups]}."
        )
    return limits.pop() if limits else None


def rounding_seed(group: Group, group_index: int) -> int | None:
    """Kernels know a parameter by its position in its group, so each group gets its own seed."""
    if not group["stochastic_rounding"]:
        return None
    seed: int = group["seed"]
    return (seed + group_index * 0x9E3779B97F4A7C15) % 2**64


def state_dtype(group: Group, name: str, param: torch.Tensor) -> torch.dtype:
    dtype: torch.dtype = group["state_dtype"] or param.dtype
    if (param.dtype, dtype) == (torch.float16, torch.bfloat16):
        raise TypeError(f"{name} is float16, so its state_dtype must be torch.float32 or None.")
    return dtype
