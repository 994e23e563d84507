"""Describes to the kernels where the codes and scales of quantized groups are stored."""

from typing import NamedTuple

import torch

from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import TensorSpec


def code_bytes(group_size: int, bits: int) -> int:
    return (group_size * bits + 7) // 8


class Groups(NamedTuple):
    """Codes and scales, each with a dense row for each group. Both may be views of one matrix."""

    codes: TensorSpec
    scales: TensorSpec

    def fields(self) -> dict[str, object]:
        codes, scales = self
        return {
            "codes": codes,
            "code_stride": codes.stride(0),
            "scales": scales,
            "scale_stride": scales.stride(0) * scales.itemsize,
        }

    def are_aligned(self, code_alignment: int) -> bool:
        """Whether they are aligned for the kernels that keep a row in registers."""
        codes, scales = (each.low_bits(each.stride(0)) for each in self)
        return bool((codes % code_alignment | scales % 4) == 0)


def new_seed(plan: Plan) -> TensorSpec:
    """Draws a seed on the device, so it follows torch.manual_seed and varies in graph replays."""
    plan.call(torch.Tensor.random_, seed := plan.new((1,), torch.int64))
    return seed
