"""Says what is wrong with an update's tensors, once the native loop has found that something is."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from opkiln import _placement
from opkiln._core import overlap
from opkiln._core.dtypes import DTYPES
from opkiln._multi_tensor import variants
from opkiln._multi_tensor.update import GRAD, PARAM, Update


class StepCountError(ValueError):
    """A step count is not one float32 on its parameter's device."""


class _Use(NamedTuple):
    footprint: overlap.Footprint
    update: Update
    column: int
    row: int


def _where(place: _placement.Placement | None) -> str:
    return "the host" if place is None else f"GPU {place.ordinal}"


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a subclass, or a transform of `torch.func`, stands between us and the memory."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether torch only flags the tensor as negated or as zero, which a kernel would not see."""
    return tensor.is_neg() or tensor._is_zerotensor()


def check_tensor(
    name: str, tensor: object, *, written: bool = True, is_codes: bool = False
) -> None:
    """Raises unless some kernel could take `tensor`, or a copy of it."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be dense, not {tensor.layout}; see Tensor.to_dense().")
    if is_codes and tensor.dtype != torch.uint8:
        raise TypeError(f"{name} must be uint8, as it has scales, not {tensor.dtype}.")
    if not is_codes and tensor.dtype not in DTYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {tensor.dtype}.")
    if tensor.is_nested or _is_wrapper(tensor):
        raise TypeError(f"{name} must be a plain tensor, not a nested or wrapped one.")
    if not tensor.is_cpu and _placement.placement(tensor) is None:
        raise ValueError(
            f"{name} must be on the CPU or on an AMD or NVIDIA GPU, but is on {tensor.device}; "
            "move it there."
        )
    if tensor._is_zerotensor():
        if written:
            raise ValueError(f"{name} is one of torch's zero tensors, with no memory; clone it.")
    elif tensor.numel() > 0 and tensor.untyped_storage().data_ptr() == 0:
        raise ValueError(f"{name} has had its storage freed; gather or reallocate it first.")


def _check_dtypes(update: Update, row: int) -> None:
    dtypes = tuple(str(tensors[row].dtype).removeprefix("torch.") for tensors in update.columns)
    for column, dtype in enumerate(dtypes):
        allowed = variants.allowed(update.rule, dtypes, column)
        if dtype not in allowed:
            wanted = f"must be {' or '.join(allowed)}" if allowed else "cannot be written"
            raise TypeError(
                f"{update.name(column, row)} is {dtype}, but {wanted} beside a {dtypes[PARAM]} "
                "parameter and this state; convert it."
            )
    if update.step.rounding_seed is not None and dtypes[PARAM] == "float16":
        raise TypeError(
            f"stochastic_rounding is for bfloat16, and {update.name(PARAM, row)} is float16; put "
            "it in a group without that option."
        )


def check_row(update: Update, row: int) -> None:
    """Raises if a parameter, its gradient or its state is wrong in anything but its strides."""
    param = update.columns[PARAM][row]
    for column, tensors in enumerate(update.columns):
        name, tensor = update.name(column, row), tensors[row]
        is_scales, is_written = update.rule.holds_scales(column), update.rule.writes(column)
        is_codes = bool(update.rule.group_size) and column > GRAD and not is_scales
        check_tensor(name, tensor, written=is_written, is_codes=is_codes)
        place = update.placement(tensor)
        expected = None if update.host_only else update.placement(param)
        if place != expected:
            reason = "for a CPU optimizer" if update.host_only else "like its parameter"
            raise ValueError(
                f"{name} must be on {_where(expected)} {reason}, but is on {_where(place)}; move "
                "it there."
            )
        shape = update.rule.shape_of_scales(param.numel()) if is_scales else param.shape
        if tensor.shape != shape:
            whose = "the" if is_scales else "its parameter's"
            raise ValueError(
                f"{name} must have {whose} shape {tuple(shape)}, not {tuple(tensor.shape)}; is it "
                "from another model?"
            )
        if is_written and tensor.numel() > 0 and overlap.footprint(tensor).repeats_itself:
            raise ValueError(
                f"{name} is updated in place, but its elements share memory, as those of an "
                "expanded tensor do; clone it."
            )
    _check_dtypes(update, row)
    if update.step_counts is not None and not is_scalar_beside(param, update.step_counts[row]):
        raise StepCountError(
            f"step of {update.name(PARAM, row)} must be one float32 on "
            f"{_where(update.placement(param))}."
        )


def is_scalar_beside(param: torch.Tensor, scalar: object) -> bool:
    """Whether a kernel that updates `param` can read `scalar` as a float."""
    return (
        isinstance(scalar, torch.Tensor)
        and not (_is_wrapper(scalar) or is_lazy(scalar))
        and (scalar.dtype, scalar.numel(), scalar.device) == (torch.float32, 1, param.device)
        and _placement.placement(scalar) == _placement.placement(param)
    )


def check_apart(updates: Sequence[Update]) -> None:
    """Raises, naming them, if a tensor that is written has an element in common with another."""
    uses = [
        _Use(overlap.footprint(tensor), update, column, row)
        for update in updates
        for column, tensors in enumerate(update.all_columns())
        for row, tensor in enumerate(tensors)
        if tensor.numel() > 0 and not tensor._is_zerotensor()
    ]
    written = [use.update.rule.writes(use.column) for use in uses]
    if pair := overlap.find_overlap([use.footprint for use in uses], written):
        first, second = (uses[i].update.name(uses[i].column, uses[i].row) for i in pair)
        raise ValueError(
            f"{first} and {second} share memory, which the update writes; pass each parameter "
            "once, and give each its own state."
        )
