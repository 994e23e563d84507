"""DeepSpeed's `ragged_ops`: FastGen's pinned buffers, and its views of one buffer of weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opkiln._core import checks

__all__ = ["allocate_fast_host_buffer", "allocate_view_like", "allocate_view_on"]


def allocate_fast_host_buffer(device_mirror: Tensor) -> Tensor:
    """Returns a host tensor of that shape and dtype, which is pinned if the mirror is on a GPU."""
    checks.check("device_mirror", device_mirror, None)
    return device_mirror.new_empty(
        device_mirror.shape, device="cpu", pin_memory=not device_mirror.is_cpu
    )


def allocate_view_like(
    shape: Sequence[int], strides: Sequence[int], dummy_tensor: Tensor, buffer: Tensor, offset: int
) -> Tensor:
    """Returns a view with the dummy's dtype, which starts `offset` bytes into the buffer."""
    checks.check("dummy_tensor", dummy_tensor, None)
    checks.check("buffer", buffer, None)
    dtype, all_bytes = dummy_tensor.dtype, buffer.view(-1).view(torch.uint8)
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    end = offset + (last + 1) * dtype.itemsize * all(shape)
    if offset < 0 or end > len(all_bytes):
        raise ValueError(
            f"The view takes bytes {offset} to {end}, but the buffer has only {len(all_bytes)}."
        )
    return all_bytes[offset:end].view(dtype).as_strided(shape, strides)


def allocate_view_on(tensor: Tensor, buffer: Tensor, offset: int) -> Tensor:
    """Returns such a view with the shape, strides and dtype of `tensor`."""
    checks.check("tensor", tensor, None)
    return allocate_view_like(tensor.shape, tensor.stride(), tensor, buffer, offset)
