"""Lets the native code read torch's tensors, and mark them as written."""

from collections.abc import Iterable

import torch

from opkiln import _native

_HOST_MEMORY = -1


def describe(tensor: torch.Tensor) -> tuple[object, ...] | None:
    """Reads a tensor's layout in Python, for a torch whose C functions the binding cannot find."""
    try:
        return (
            tensor.data_ptr(),
            tensor.storage_offset(),
            str(tensor.dtype).removeprefix("torch."),
            _HOST_MEMORY if tensor.is_cpu else abs(hash(tensor.device)),
            tensor.shape,
            tensor.stride(),
            tensor.is_neg() or tensor.is_conj(),
            tensor.is_meta,
        )
    except RuntimeError:  # Sparse, nested, or a subclass with no memory of its own.
        return None


READER = _native.TensorReader(
    torch.empty(0, device="cpu"), torch.nn.Parameter, describe, use_c_functions=True
)


def mark_written(columns: Iterable[list[torch.Tensor]]) -> None:
    """Lets autograd notice if a backward pass still needs the old values."""
    with torch.inference_mode():  # Elsewhere, marking a tensor made in this mode is an error.
        for tensors in columns:
            if READER.has_c_functions:
                READER.bump_versions(tensors)
            else:
                for tensor in tensors:
                    torch.autograd.graph.increment_version(tensor)
