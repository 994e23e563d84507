"""Packs FP6 weights into the form that kernels/fp6 reads and docs/quantization.md describes."""

import torch
from torch import Tensor
from torch.nn import functional

from opkiln.ops._quantize import quantize

PACKING_VERSION = 1
PANEL = 64
PLANE_BYTES = PANEL * PANEL * 2 // 8  # A panel has three planes, each with two bits for a weight.

# A padded matrix splits into the axes
# (down, quarter, row, across, run, part, word in run, pair in word, half).
_SPLIT = 4, 16, 2, 4, 2, 2, 2
# Packing permutes those axes to
# (run, word in run, down, across, row, part, quarter, half, pair in word).
_ORDER = 4, 6, 0, 3, 2, 5, 1, 8, 7
_FROM_FP16_BIAS = 2**12  # fp16's exponent has a bias of 15, not 3.


def codes_shape(channels: int, features: int) -> tuple[int, ...]:
    return (channels + PANEL - 1) // PANEL, (features + PANEL - 1) // PANEL, 3, 16, 4, 4


def _padded(matrix: Tensor) -> Tensor:
    return functional.pad(matrix, (0, -matrix.size(1) % PANEL, 0, -matrix.size(0) % PANEL))


def _planes_of(spread: Tensor, down: int, across: int) -> Tensor:
    """`spread` has a byte for each code, with the sign on top and the rest in the low five bits."""
    split = spread.view(down, *_SPLIT[:2], across, *_SPLIT[2:])
    a, b, c, d = split.permute(_ORDER).reshape(4, down, across, PLANE_BYTES)
    planes = [a | (d & 0x80) >> 1 | (d & 0x10) << 1, b | (d & 0x0C) << 3, c | (d & 0x03) << 5]
    return torch.stack(planes, dim=2)


def _values_of(spread: Tensor) -> Tensor:
    halves = ((spread & 0x9F).to(torch.int16) << 8).view(torch.float16)
    return halves * _FROM_FP16_BIAS


def pack(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the int32 codes, and each channel's float32 scale."""
    channels, features = weight.shape
    down, across, *_ = shape = codes_shape(channels, features)
    quantized = quantize(_padded(weight.detach()), "e3m2")
    x, y, z = quantized.codes.view(-1, 3).unbind(1)
    codes = torch.stack([x, x >> 6 | y << 2, y >> 4 | z << 4, z >> 2], dim=1)
    planes = _planes_of((codes & 0x20) << 2 | codes & 0x1F, down, across)
    return planes.view(torch.int32).view(shape), quantized.scales[:channels, 0].clone()


def pack_values(weight: Tensor) -> Tensor:
    """Packs a float16 matrix of E3M2's own values, as bytes of `[down, across, plane, byte]`."""
    values = _padded(weight.detach()).contiguous()
    spread = ((values / _FROM_FP16_BIAS).view(torch.int16) >> 8).to(torch.uint8)
    if (is_other := _values_of(spread) != values).any():
        raise ValueError(
            f"weight holds {values[is_other][0].item()}, which is not a value of FP6 (E3M2); "
            "quantize it first."
        )
    return _planes_of(spread, *codes_shape(*weight.shape)[:2])


def unpack(first: Tensor, others: Tensor, channels: int, features: int) -> Tensor:
    """Returns the codes' values in float16, from the panels' first plane and their other two."""
    down, across = first.shape[:2]
    a, (b, c) = first.view(torch.uint8), others.view(torch.uint8).chunk(2, dim=2)
    d = (a & 0x40) << 1 | (a & 0x20) >> 1 | (b & 0x60) >> 3 | (c & 0x60) >> 5
    shape = down, *_SPLIT[:2], across, *_SPLIT[2:]
    ordered = torch.stack([a, b, c, d]).view([shape[dim] for dim in _ORDER])
    spread = ordered.movedim(tuple(range(len(_ORDER))), _ORDER).reshape(down * PANEL, -1)
    return _values_of(spread[:channels, :features])
