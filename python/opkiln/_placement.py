"""Tells which GPU and stream a tensor is on.

The mock device replaces `placement` and nothing else, so always call it through this module.
"""

import functools
from typing import Any, NamedTuple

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


# A plan for tensors on a real GPU calls these itself, as torch's compiled code does. A build of
# torch for the CPU alone lacks them.
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
allocate_on_current_gpu: Any = vars(torch._C._dynamo.guards).get("_empty_strided_cuda")
