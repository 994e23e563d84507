"""Launch plans, for sizes that no test could allocate and for GPUs other than the first."""

import random
import struct

import pytest
import torch

from opkiln import ops
from opkiln._core import row_kernels
from tests.mock_device import memory
from tests.mock_device.session import mock_gpus


@pytest.mark.parametrize("wave_size", [32, 64])
@pytest.mark.parametrize("splits_rows", [False, True])
def test_row_groups_cover_the_matrix_in_whole_warps(wave_size, splits_rows):
    generator = random.Random(0)
    shapes = [(2**23 + 16, 256), (1, 2**32 + 1), (2**31 + 8, 8)]
    shapes += [[int(2 ** generator.uniform(0, 16)) for _ in range(2)] for _ in range(500)]
    for rows, width in shapes:
        grid = row_kernels.grid_on_gpu(
            rows, width, per_thread=32, max_lanes=512, wave_size=wave_size, splits_rows=splits_rows
        )
        assert 0 < width - (grid.segments - 1) * grid.segment_width <= grid.segment_width
        assert 0 <= grid.groups - rows * grid.segments < grid.groups_in_block
        assert grid.threads % wave_size == 0
        assert grid.threads <= 512
        assert (grid.threads - 1) >> grid.group_shift == grid.groups_in_block - 1
        if splits_rows or width <= 32 * 512:
            assert grid.segment_width <= 32 * grid.lanes


def test_too_many_rows_are_refused():
    with pytest.raises(ValueError, match=r"more than 2\^32 threads; split the tensor"):
        row_kernels.grid_on_gpu(
            2**32, 1, per_thread=32, max_lanes=512, wave_size=32, splits_rows=False
        )


@pytest.mark.parametrize("width", [256, 255])
def test_rows_may_be_gigabytes_apart(width, tmp_path):
    """The file is sparse, so this takes three pages of memory."""
    stride = 2**31 + 64
    with open(tmp_path / "rows", "wb") as file:
        file.seek(2 * 2 * stride)
        file.write(struct.pack("<H", 0x3F80) * 256)
    flat = torch.from_file(str(tmp_path / "rows"), True, 2 * stride + 256, dtype=torch.bfloat16)
    x = flat.as_strided((3, width), (stride, 1))
    with mock_gpus("gfx942") as machine:
        results = ops.rms_norm(x, width), ops.dequantize(ops.quantize(x, "e4m3"))
        results += (ops.swiglu(x, x).round(),)
    assert len(machine.launches) == 4
    for result in results:
        assert result.tolist() == [[0] * width, [0] * width, [1] * width]


@pytest.mark.parametrize("gpus", [("gfx1036", "gfx90a"), ("sm_80", "sm_90")], ids=str)
def test_a_tensor_on_the_second_gpu(gpus):
    with mock_gpus(*gpus) as machine:
        output = ops.layer_norm(memory.put(torch.tensor([1.5, 0, 0, 0]), 1), 4)
        assert output.tolist() == pytest.approx([1.7320, -0.5773, -0.5773, -0.5773], abs=1e-4)
        assert [(each.device, each.architecture) for each in machine.launches] == [(1, gpus[1])]
        assert (machine.thread.device, machine.thread.contexts) == (0, [])
        with pytest.raises(ValueError, match="weight must be on GPU 1 like input, but is on GPU 0"):
            ops.layer_norm(output, 4, torch.ones(4))
