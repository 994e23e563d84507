"""DeepSpeed's `utils` op, which views tensors as bytes."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from opkiln._core import checks, overlap

__all__ = ["cast_to_byte_tensor"]


def _as_bytes(tensor: Tensor) -> Tensor:
    checks.check("src_tensor", tensor, None)
    if tensor.nbytes <= 1:
        return tensor
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not overlap.footprint(tensor).is_dense:
        tensor = tensor.contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@overload
def cast_to_byte_tensor(src_tensor: Tensor) -> Tensor: ...
@overload
def cast_to_byte_tensor(src_tensor: Sequence[Tensor]) -> list[Tensor]: ...


def cast_to_byte_tensor(src_tensor: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    """Returns a flat view of each tensor's memory. Of one with gaps or repeats, it is a copy."""
    if isinstance(src_tensor, Tensor):
        return _as_bytes(src_tensor)
    return [_as_bytes(tensor) for tensor in src_tensor]
