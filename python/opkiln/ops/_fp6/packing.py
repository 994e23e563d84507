"""Packs FP6 weights into the form that kernels/fp6 reads and docs/quantization.md describes."""

import torch
from torch import Tensor
from torch.nn import functional

from opkiln.ops._quantize import quantize

PACKING_VERSION = 1
PANEL = 64

# A padded matrix splits into the axes
# (down, quarter, row, across, run, part, word in run, pair in word, half).
_SPLIT = 4, 16, 2, 4, 2, 2, 2
# Packing permutes those axes to
# (run, word in run, down, across, row, part, quarter, half, pair in word).
_ORDER = 4, 6, 0, 3, 2, 5, 1, 8, 7


def codes_shape(channels: int, features: int) -> tuple[int, ...]:
    return (channels + PANEL - 1) // PANEL, (features + PANEL - 1) // PANEL, 3, 16, 4, 4


def pack(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the int32 codes, and each channel's float32 scale."""
    channels, features = weight.shape
    down, across, *_ = shape = codes_shape(channels, features)
    padded = functional.pad(weight.detach(), (0, -features % PANEL, 0, -channels % PANEL))
    quantized = quantize(padded, "e3m2")
    x, y, z = quantized.codes.view(-1, 3).unbind(1)
    codes = torch.stack([x, x >> 6 | y << 2, y >> 4 | z << 4, z >> 2], dim=1)
    spread = (codes & 0x20) << 2 | codes & 0x1F

    split = spread.view(down, *_SPLIT[:2], across, *_SPLIT[2:])
    a, b, c, d = split.permute(_ORDER).reshape(4, down, across, -1)
    planes = [a | (d & 0x80) >> 1 | (d & 0x10) << 1, b | (d & 0x0C) << 3, c | (d & 0x03) << 5]
    words = torch.stack(planes, dim=2).view(torch.int32).view(shape)
    return words, quantized.scales[:channels, 0].clone()


def unpack(codes: Tensor, scales: Tensor, features: int) -> Tensor:
    """Returns the weights in float32, with torch's ops."""
    down, across = codes.shape[:2]
    a, b, c = codes.contiguous().view(torch.uint8).flatten(3).unbind(2)
    d = (a & 0x40) << 1 | (a & 0x20) >> 1 | (b & 0x60) >> 3 | (c & 0x60) >> 5
    shape = down, *_SPLIT[:2], across, *_SPLIT[2:]
    ordered = torch.stack([a, b, c, d]).view([shape[dim] for dim in _ORDER])
    spread = ordered.movedim(tuple(range(len(_ORDER))), _ORDER).reshape(down * PANEL, -1)
    halves = ((spread[: len(scales), :features] & 0x9F).to(torch.int16) << 8).view(torch.float16)
    return halves.float() * 2**12 * scales[:, None]  # fp16's exponent has a bias of 15, not 3.
