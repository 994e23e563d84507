"""Launches a kernel with its struct given as a sequence of fields."""

from collections.abc import Sequence

import torch

from opkiln import _native
from opkiln._core import structs
from opkiln._core.structs import pack as pack
from opkiln._placement import Placement


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def on_gpu(
    place: Placement, name: str, blocks: int, threads: int, struct: str, fields: Sequence[float]
) -> None:
    kernel, packer = place.device.kernel(name.partition("_")[0], name), structs._packer(struct)[0]
    _native.Queue.of_stream(place.stream).launch(kernel, blocks, threads, packer.pack(*fields))
