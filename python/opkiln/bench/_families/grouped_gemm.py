"""The grouped GEMM beside torch's, and beside a loop of products. A workload is the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln._core.planning import planned
from opkiln.bench import _op_benchmark, _workloads
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._settings import Settings
from opkiln.bench._workloads import Shape
from opkiln.ops import _grouped_gemm

ON_GPU = ["grouped-gemm"]

_MULTIPLY = planned(_grouped_gemm.grouped_gemm)


def _with_ends(input: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    experts, rows, _ = input.shape
    return input.flatten(0, 1), weights, torch.arange(1, experts + 1, device=input.device) * rows


def _for_opkiln(input: Tensor, weights: Tensor) -> Sequence[Any]:
    input, weights, ends = _with_ends(input, weights)
    return input.new_empty(len(input), weights.size(2)), input, weights, ends


def _ours(output: Tensor, input: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    _MULTIPLY(input, weights, None, ends, "identity", output)
    return output


def _for_torch(input: Tensor, weights: Tensor) -> Sequence[Any]:
    input, weights, ends = _with_ends(input, weights)
    return input, weights, ends.int()


def _for_loop(input: Tensor, weights: Tensor) -> Sequence[Any]:
    """A real loop would first wait for the experts' sizes. This one is given them."""
    output = input.new_empty(*input.shape[:2], weights.size(2))
    return output, list(zip(input, weights, output, strict=True))


def _loop(output: Tensor, experts: list[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    for rows, weight, result in experts:
        torch.mm(rows, weight, out=result)
    return output


def _torch_has_a_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Elsewhere, `_grouped_mm` is a loop that waits for the GPU, which no graph can hold."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    is_fit = is_nvidia and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return is_fit and dtype == torch.bfloat16 and hasattr(torch, "_grouped_mm")


def _benchmark_of(rows: int, shape: Shape, contenders: dict[str, Contender]) -> OpBenchmark:
    experts, depth, columns = shape
    moved = 1 + rows / columns + rows / depth  # The input and the output go with the weights.
    return OpBenchmark(
        f"grouped, {rows} by",
        lambda shape: [(experts, rows, depth), shape],
        torch.bmm,
        (lambda size: size * moved) if rows < max(_workloads.ROWS_OF_AN_EXPERT) else None,
        contenders,
    )


def grouped_gemm(settings: Settings) -> Outcomes:
    for dtype in _op_benchmark.first_chosen(settings, "bfloat16", "float16"):
        contenders = {"opkiln": Contender(_ours, _for_opkiln)}
        if _torch_has_a_kernel(settings.gpu.device, dtype):
            contenders["torch._grouped_mm"] = Contender(torch._grouped_mm, _for_torch)
        contenders["torch, a loop"] = Contender(_loop, _for_loop)
        for shape in _workloads.EXPERTS:
            for rows in _workloads.ROWS_OF_AN_EXPERT:
                benchmark = _benchmark_of(rows, shape, contenders)
                yield from _op_benchmark.run(settings, benchmark, shape, dtype)
