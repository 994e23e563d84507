"""Tells which GPU and stream a tensor is on.

The mock device replaces `placement` and nothing else, so always call it through this module.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from opkiln import _devices


class Placement(NamedTuple):
    vendor: str  # `rocm` or `cuda`.
    ordinal: int
    stream: int  # The driver's handle of the device's current stream.

    @property
    def device(self) -> _devices.Device:
        return _devices.device(self.vendor, self.ordinal)


_placement_of = functools.lru_cache(maxsize=64)(Placement)


def placement(tensor: torch.Tensor) -> Placement | None:
    """Returns None for a tensor that is on no AMD or NVIDIA GPU."""
    if not tensor.is_cuda:  # ROCm's torch calls its GPUs `cuda` too.
        return None
    ordinal = tensor.get_device()
    # torch's compiled code makes this same call, as torch.cuda.current_stream takes microseconds.
    stream = torch._C._cuda_getCurrentRawStream(ordinal)
    return _placement_of("rocm" if torch.version.hip else "cuda", ordinal, stream)


# A build of torch for the CPU alone lacks this.
current_gpu: Callable[[], int] | None = getattr(torch._C, "_cuda_getDevice", None)


def quick_allocator(device: torch.device) -> Callable[..., torch.Tensor] | None:
    """Returns a function of shape, strides and dtype that allocates on `device`, if there is one.

    torch's compiled code allocates with it, as it skips the dispatcher. It knows only the current
    GPU, so a plan's signature includes which one that is.
    """
    is_current = device.type == "cuda" and current_gpu is not None and device.index == current_gpu()
    return vars(torch._C._dynamo.guards)["_empty_strided_cuda"] if is_current else None
