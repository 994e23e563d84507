"""Hopper's wrappers, on small integers, whose products are exact in every order of summing."""

import pytest
import torch

from opkiln import _native
from opkiln._core import planning
from tests.kernels.warpgroup_probe import HEIGHT, Form, is_supported, multiply
from tests.support.gpus import MockGpu, RealGpu

Gpu = MockGpu | RealGpu

COPYING = [
    "float16_along_along_32_32",
    "bfloat16_along_along_128_128",
    "float16_along_down_64_64",
    "bfloat16_down_along_64_32",
    "bfloat16_down_down_32_64",
    "float16_down_down_128_32",
]
LOADING = [
    "float16_registers_down_32_64",
    "bfloat16_registers_along_64_64",
    "bfloat16_registers_down_128_32",
    "float16_stored_along_64_128",
]
STEPS = 5  # The ring has two slots, so each parity comes round again.


@pytest.fixture(autouse=True)
def _needs_hopper(gpu: Gpu) -> None:
    if not is_supported(gpu.on_gpu(torch.zeros(1))):
        pytest.skip("only sm_90 has these instructions")


def factors(
    gpu: Gpu, name: str, outer: tuple[int, ...] = (1, 1, 1), short: int = 0
) -> list[torch.Tensor]:
    """Returns both as the kernel reads them. Their matrices end `short` of each far edge."""
    form = Form.of(name)
    both = []
    for lines, way in (HEIGHT, form.left), (form.width, form.right):
        rows, columns = (STEPS * form.depth, lines)[:: 1 if way == "down" else -1]
        whole = gpu.on_gpu(torch.randint(-3, 4, (*outer, rows, columns)).to(form.dtype))
        both.append(whole[..., : rows - short, : columns - short])
    return both


def expected(name: str, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    form = Form.of(name)
    a, b = left.cpu().double(), right.cpu().double()
    product = (a.t() if form.left == "down" else a) @ (b if form.right == "down" else b.t())
    result = torch.zeros(HEIGHT, form.width, dtype=torch.float64)
    result[: len(product), : product.shape[1]] = 3 * product
    return result


@pytest.mark.parametrize("name", COPYING + LOADING)
def test_every_form_of_operand(gpu: Gpu, name: str) -> None:
    left, right = factors(gpu, name)
    result = multiply(name, left, right, STEPS)
    assert torch.equal(result.cpu().double(), expected(name, left[0, 0, 0], right[0, 0, 0]))


@pytest.mark.parametrize("name", COPYING)
def test_a_copy_fills_with_zeros_past_the_edges(gpu: Gpu, name: str) -> None:
    # The second call replays the first one's plan, and so must encode its own sizes and addresses.
    plans = planning.count_plans()
    for short in 3, 21:
        left, right = factors(gpu, name, (2, 3, 4), short)
        result = multiply(name, left, right, STEPS + 1, index=(1, 2, 3))
        assert torch.equal(result.cpu().double(), expected(name, left[1, 2, 3], right[1, 2, 3]))
    assert planning.count_plans() <= plans + 1


@pytest.mark.parametrize("index", [(2, 0, 0), (0, 3, 0), (0, 0, 4)])
def test_a_box_outside_the_tensor_is_all_zeros(gpu: Gpu, index: tuple[int, int, int]) -> None:
    left, right = factors(gpu, COPYING[0], (3, 4, 5))
    result = multiply(COPYING[0], left[:2, :3, :4], right[:2, :3, :4], STEPS, index=index)
    assert result.count_nonzero() == 0


def test_a_stride_may_be_zero_or_wrap_around(gpu: Gpu) -> None:
    name = COPYING[2]
    left, right = (each.expand(2, 3, -1, -1, -1) for each in factors(gpu, name, (2, 1, 1)))
    result = multiply(name, left, right, STEPS, index=(1, 2, 2**30), wraps=True)
    assert torch.equal(result.cpu().double(), expected(name, left[1, 0, 0], right[1, 0, 0]))


def test_the_driver_refuses_a_misaligned_tensor(gpu: Gpu) -> None:
    name = COPYING[0]
    left, right = factors(gpu, name)
    with pytest.raises(_native.DriverError, match="cuTensorMapEncodeTiled"):
        multiply(name, left[..., 1:], right, STEPS)
    result = multiply(name, left, right, STEPS)
    assert torch.equal(result.cpu().double(), expected(name, left[0, 0, 0], right[0, 0, 0]))
