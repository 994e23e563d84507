"""Plans the launches of kernels/fp6, or torch's ops in their place off a GPU."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from opkiln._core import checks
from opkiln._core.dtypes import DTYPE_NAMES, ceil_div
from opkiln._core.plan import Plan
from opkiln._core.symbols import smaller
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._fp6 import packing
from opkiln.ops._fp6.packing import PANEL

# The fused kernel decodes the weights again for every 16 tokens. With more tokens than this, the
# weights are decoded once, for torch's matmul.
_MOST_FUSED_TOKENS = 64
# They are decoded about this many bytes at a time. Whole, the largest matrix of a 70B model would
# take all the memory that FastGen leaves free.
_MOST_DECODED_BYTES = 512 << 20
_STRIDE_LIMIT = 2**27  # The fused kernel reaches a block's tokens by 32-bit offsets in bytes.
# Starting and finishing a block take about as long as this many panels in each of its warps.
_PANELS_OF_OVERHEAD = 2


class Weights(NamedTuple):
    """A packed matrix, in dense and aligned tensors."""

    first: TensorSpec  # [down, across, the first plane of a panel]
    others: TensorSpec  # [down, across, its other two planes]
    scales: TensorSpec  # [channels], of float16, float32, or float32's bits as int32.
    features: int

    @property
    def channels(self) -> int:
        return self.scales.size(0)

    @property
    def width(self) -> int:
        """The number of features, padded to whole vectors."""
        return self.features + -self.features % checks.ALIGNMENT

    def narrow(self, top: int, down: int) -> "Weights":
        """Returns at most `down` rows of panels."""
        planes = self.first.narrow(0, top, down), self.others.narrow(0, top, down)
        return Weights(*planes, self.scales.narrow(0, top * PANEL, down * PANEL), self.features)

    def fields(self) -> dict[str, object]:
        """Returns the kernels' struct of this name."""
        return {
            **{
                name: {"words": planes, "stride": planes.stride(1) * planes.itemsize // 4}
                for name, planes in (("first", self.first), ("others", self.others))
            },
            "scales": self.scales,
            "has_fp16_scales": int(self.scales.dtype == torch.float16),
            "channels": self.channels,
            "features": self.width,
        }


def _decode_with_torch(first: Tensor, others: Tensor, scales: Tensor, weight: Tensor) -> None:
    scales = scales if scales.is_floating_point() else scales.view(torch.float32)
    weight.copy_(packing.unpack(first, others, *weight.shape) * scales.float()[:, None])


def decode(plan: Plan, weights: Weights, dtype: torch.dtype) -> TensorSpec:
    """Returns the dense matrix, `[channels, features]`."""
    shape = weights.channels, weights.features
    if plan.gpu is None or dtype not in DTYPE_NAMES:
        dense = plan.new(shape, dtype)
        plan.call(_decode_with_torch, weights.first, weights.others, weights.scales, dense)
        return dense
    kernel = plan.kernel("fp6", f"fp6_decode_{DTYPE_NAMES[dtype]}")
    dense = plan.new((weights.channels, weights.width), dtype)
    panels = weights.first.size(0) * weights.first.size(1)
    plan.launch(kernel, panels, weights=weights.fields(), output=dense)
    if weights.width == weights.features:
        return dense
    return plan.copy(plan.new(shape, dtype), dense.narrow(1, 0, weights.features))


def _multiply_decoded(
    plan: Plan, rows: TensorSpec, weights: Weights, bias: TensorSpec | None, output: TensorSpec
) -> None:
    down, size = weights.first.size(0), weights.channels * weights.features * rows.itemsize
    pieces = int(smaller(ceil_div(size, _MOST_DECODED_BYTES), down))
    for piece in range(pieces):
        top, bottom = down * piece // pieces, down * (piece + 1) // pieces
        some = weights.narrow(top, bottom - top) if pieces > 1 else weights
        factors = rows, decode(plan, some, rows.dtype).t()
        product = output.narrow(1, top * PANEL, some.channels)
        if bias is None:
            plan.call(torch.mm, *factors, out=product)
        else:
            plan.call(
                torch.addmm, bias.narrow(0, top * PANEL, some.channels), *factors, out=product
            )


def _choose_row_bits(down: int, across: int, geometry: Mapping[str, int], processors: int) -> int:
    """Returns the logarithm of the rows of panels in a block with which the last one ends soonest.

    The number of tokens has no say, so on matrix cores a token's bits do not depend on its batch.
    """

    def time(bits: int) -> int:
        rounds = ceil_div(down, processors << bits)
        return rounds * (ceil_div(across, geometry["waves"] >> bits) + _PANELS_OF_OVERHEAD)

    return min(range(geometry["most_rows"].bit_length()), key=time)


def multiply(
    plan: Plan, input: TensorSpec, weights: Weights, bias: TensorSpec | None, output: TensorSpec
) -> None:
    """Writes `input @ weights^T + bias` to `output`, which is dense."""
    if plan.gpu is not None:
        checks.dtype_name("input", input)
    rows, bias = plan.as_rows(input, weights.features), bias and plan.dense(bias, input.dtype)
    tokens = rows.size(0)
    is_fused = 0 < tokens <= _MOST_FUSED_TOKENS and weights.width < _STRIDE_LIMIT
    if plan.gpu is None or not is_fused:
        _multiply_decoded(plan, rows, weights, bias, output.view(tokens, weights.channels))
        return

    if weights.width != weights.features:
        rows, unpadded = plan.zeros((tokens, weights.width), input.dtype), rows
        plan.copy(rows.narrow(1, 0, weights.features), unpadded)
    rows = plan.aligned(rows if rows.stride(0) < _STRIDE_LIMIT else plan.dense(rows))
    kernel = plan.kernel("fp6", f"fp6_linear_{DTYPE_NAMES[input.dtype]}")
    down, across = weights.first.shape[:2]
    row_bits = _choose_row_bits(down, across, kernel.geometry, plan.gpu.processors)
    plan.launch(
        kernel,
        ceil_div(down, 1 << row_bits) * ceil_div(tokens, kernel.geometry["tokens_in_block"]),
        weights=weights.fields(),
        input=rows,
        input_stride=rows.stride(0),
        tokens=tokens,
        row_bits=row_bits,
        bias=bias,
        output=output,
    )
