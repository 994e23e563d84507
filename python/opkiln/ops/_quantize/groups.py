"""Describes to the kernels where the codes and scales of quantized groups are stored."""

from typing import NamedTuple

import torch


def code_bytes(group_size: int, bits: int) -> int:
    return (group_size * bits + 7) // 8


class Groups(NamedTuple):
    """Codes and scales, each with a dense row for each group. Both may be views of one matrix."""

    codes: torch.Tensor
    scales: torch.Tensor

    def fields(self) -> tuple[int, int, int, int]:
        codes, scales = self
        scale_stride = scales.stride(0) * scales.itemsize
        return codes.data_ptr(), codes.stride(0), scales.data_ptr(), scale_stride


def are_aligned(fields: tuple[int, int, int, int], code_alignment: int) -> bool:
    """Whether codes and scales are aligned for the kernels that keep a row in registers."""
    codes, code_stride, scales, scale_stride = fields
    return (codes | code_stride) % code_alignment == 0 and (scales | scale_stride) % 4 == 0


def new_seed(beside: torch.Tensor) -> torch.Tensor:
    """Draws a seed on the device, so it follows torch.manual_seed and varies in graph replays."""
    return beside.new_empty(1, dtype=torch.int64).random_()
