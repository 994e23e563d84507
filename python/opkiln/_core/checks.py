"""Checks an op's arguments. Planners and torch.compile can both run these."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln import _spelling
from opkiln._core.dtypes import DTYPE_NAMES, DTYPES
from opkiln._core.reals import Real
from opkiln._core.symbols import Symbol
from opkiln._core.tensor_spec import AnyTensor, TensorSpec

ALIGNMENT = 8  # The 16-bit elements in one 16-byte vector access.


def _listed(dtypes: Collection[torch.dtype]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def _type_name(value: object) -> str:
    return {Symbol: "int", Real: "float"}.get(type(value), type(value).__name__)


def check(name: str, tensor: object, dtypes: Collection[torch.dtype] | None = DTYPES) -> None:
    """Raises unless `tensor` is dense and has one of `dtypes`."""
    if not isinstance(tensor, (Tensor, TensorSpec)):
        raise TypeError(f"{name} must be a tensor, not {_type_name(tensor)}.")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {_listed(dtypes)}, not {tensor.dtype}; convert it.")
    if isinstance(tensor, Tensor) and (tensor.layout is not torch.strided or tensor.is_nested):
        raise TypeError(f"{name} must be dense, not sparse or nested; see Tensor.to_dense().")


def check_dtype(dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, such as torch.float16, not {dtype!r}.")
    if dtype not in DTYPES:
        raise TypeError(f"dtype must be {_listed(DTYPES)}, not {dtype}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        hint = _spelling.suggestion(value, choices)
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.{hint}")


def check_shape(name: str, tensor: AnyTensor | None, shape: Sequence[int], why: str) -> None:
    """Raises unless `tensor` is None or a float tensor of `shape`. `why` explains that shape."""
    if tensor is not None:
        check(name, tensor)
        if tensor.shape != shape:
            raise ValueError(
                f"{name} must have the shape {tuple(shape)}, {why}, not {tuple(tensor.shape)}."
            )


def dtype_name(name: str, tensor: AnyTensor) -> str:
    """Returns the dtype's name in an MMA kernel's name, or raises if it is not a 16-bit one."""
    if tensor.dtype not in DTYPE_NAMES:
        raise TypeError(
            f"On a GPU, {name} must be float16 or bfloat16, not {tensor.dtype}; convert it, or "
            "use torch.autocast."
        )
    return DTYPE_NAMES[tensor.dtype]


def check_memory(name: str, address: int, storage_offset: Any, tensor: AnyTensor) -> None:
    """With no storage, as between FSDP's gathers, a tensor's address is only its offset."""
    if (address <= storage_offset * tensor.itemsize) & (tensor.numel() != 0):
        raise ValueError(f"{name} has no memory; gather or reallocate it first.")


def dense(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous()


def new_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def broadcasts(shape: Sequence[int], whole: Sequence[int]) -> bool:
    """Whether a tensor of `shape` can be expanded to `whole`."""
    return len(shape) <= len(whole) and all(
        shape[-at] == whole[-at] or shape[-at] == 1 for at in range(1, len(shape) + 1)
    )
