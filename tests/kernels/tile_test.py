import struct
from pathlib import Path

import pytest
import torch

from opkiln import _placement
from tests.support import kernels


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [16, 11])
def test_a_chain_of_products_is_exact_on_small_integers(gpu, dtype, rows):
    matrices = torch.randint(-3, 4, (3, 16, 16)).double()
    operands = gpu.on_gpu(matrices.to(getattr(torch, dtype)))
    result = gpu.on_gpu(torch.full((16, 16), 7.0))
    arguments = struct.pack("4PI4x", *(each.data_ptr() for each in (*operands, result)), rows)
    lanes = _placement.placement(result).device.wave_size
    family = Path(__file__).with_name("tile_probe")
    kernels.launch(family, f"chain_{dtype}", result, 1, lanes, arguments)

    a, b, c = matrices
    expected = a @ b.t() @ c
    expected -= expected.amax(1, keepdim=True)
    expected[rows:] = 7
    assert torch.equal(result.cpu().double(), expected)
