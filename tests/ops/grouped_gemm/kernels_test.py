"""The grouped GEMM against float64. This runs on each family of matrix instructions."""

import pytest
import torch

from opkiln.deepspeed._ops.cutlass_ops import moe_gemm
from tests.support import moe
from tests.support.tensors import assert_accurate, assert_launched

HALVES = [torch.float16, torch.bfloat16]
# Each has a group that is taller than a block. The first has more groups than a warp has lanes.
SIZES = {
    "short": [0, 3, 17] + [0] * 66 + [1, 0],
    "medium": [0, 65, 0, 20, 0],
    "tall": [129, 131],
}


def product(gpu, input, weights, bias, ends, activation=moe.IDENTITY):
    output = gpu.on_gpu(torch.full((len(input), weights.size(2)), 7, dtype=input.dtype))
    operands = (each if each is None else gpu.on_gpu(each) for each in (input, weights, bias, ends))
    moe_gemm(output, *operands, activation)
    return output.cpu()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("height", "depth", "columns"), [("short", 520, 72), ("medium", 264, 136), ("tall", 264, 264)]
)
def test_sums_of_integers_are_exact(gpu, dtype, height, depth, columns):
    """Neither the depth nor the width is a whole number of blocks, and three rows are padding."""
    ends = torch.tensor(SIZES[height]).cumsum(0)
    shapes = (ends[-1] + 3, depth), (len(ends), depth, columns), (len(ends), columns)
    operands = [torch.randint(-3, 4, shape).to(dtype) for shape in shapes]
    output = product(gpu, *operands, ends)
    assert torch.equal(output[:-3], moe.products(*operands, ends).to(dtype))
    assert (output[-3:] == 7).all()
    assert_launched(gpu, f"grouped_gemm_{height}_{str(dtype).removeprefix('torch.')}")


@pytest.mark.parametrize("activation", moe.ACTIVATIONS)
def test_the_activation_comes_before_the_rounding(gpu, activation):
    dtype, ends = HALVES[activation % 2], torch.tensor([2, 5])
    operands = [torch.randn(shape).to(dtype) for shape in ((5, 8), (2, 8, 24), (2, 24))]
    exact = moe.ACTIVATIONS[activation](moe.products(*operands, ends))
    output = product(gpu, *operands, ends, activation)
    assert_accurate(output, exact, exact.to(dtype))


@pytest.mark.parametrize("small", ["input", "weights"])
def test_subnormals_count(gpu, small):
    """gfx90a's matrix cores would take them for zero. A large neighbour must not cost them."""
    input, weights = torch.randint(-3, 4, (3, 40)).half(), torch.randint(-3, 4, (1, 40, 32)).half()
    if small == "input":
        input *= torch.tensor([[2**-24], [100], [2**-17]]).half()
    else:
        weights *= torch.tensor([2**-22, 100]).repeat_interleave(16).half()
    ends = torch.tensor([3])
    exact = moe.products(input, weights, None, ends)
    assert torch.equal(product(gpu, input, weights, None, ends), exact.half())


def test_a_nan_stays_in_its_row_or_its_column(gpu):
    input, weights, ends = (
        torch.ones(4, 24).half(),
        torch.ones(3, 24, 16).half(),
        torch.tensor([2, 2, 4]),
    )
    input[1, -1] = weights[1] = weights[2, -1, -1] = torch.nan
    exact = moe.products(input, weights, None, ends)
    torch.testing.assert_close(
        product(gpu, input, weights, None, ends), exact.half(), equal_nan=True
    )


def test_ends_that_are_out_of_range_or_of_order_stay_within_the_matrices(gpu):
    input, weights = torch.ones(6, 8).half(), torch.ones(5, 8, 8).half()
    assert (product(gpu, input, weights, None, torch.tensor([-(2**40), 4, 1, 2**40, 9])) == 8).all()
