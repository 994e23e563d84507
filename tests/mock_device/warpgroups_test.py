"""Tests that the mock catches each missing wait in a kernel on Hopper's asynchronous units."""

import struct
from pathlib import Path

import pytest
import torch

from opkiln import _native
from tests.kernels import warpgroup_probe
from tests.mock_device.runtimes import Cuda
from tests.mock_device.session import mock_gpus
from tests.support import kernels, processes

# These follow `Mistake` in tests/kernels/warpgroup_probe.cu.
MISTAKES = [
    "none",
    "skips_await",
    "forgets_lap",
    "announces_too_little",
    "copies_too_often",
    "releases_early",
    "never_releases",
    "reads_sums_early",
    "changes_sums",
    "changes_registers",
    "skips_last_finish",
    "skips_begin",
    "skips_publish",
]
COPIED = "float16_along_along_32_32"
IN_REGISTERS = "bfloat16_registers_along_64_64"
STORED = "float16_stored_along_64_128"
SEEDS = range(8)


def is_right(name: str, mistake: str = "none", steps: int = 5, has_maps: bool = True) -> bool:
    form = warpgroup_probe.Form.of(name)
    left, right = (
        torch.randint(-3, 4, (1, 1, 1, lines, steps * form.depth)).to(form.dtype)
        for lines in (warpgroup_probe.HEIGHT, form.width)
    )
    number = MISTAKES.index(mistake)
    result = warpgroup_probe.multiply(name, left, right, steps, mistake=number, has_maps=has_maps)
    return torch.equal(result.double(), 3 * (left.double() @ right.double().mT)[0, 0, 0])


@pytest.mark.parametrize(
    ("name", "mistake", "message"),
    [
        (COPIED, "skips_await", "before its copies were awaited|shared [AB] changed"),
        (COPIED, "forgets_lap", "before its copies were awaited|shared [AB] changed|deadlock"),
        (COPIED, "announces_too_little", "more bytes than were announced"),
        (COPIED, "copies_too_often", "nobody waited for a bulk copy"),
        (COPIED, "releases_early", "shared A changed before warp"),
        (IN_REGISTERS, "releases_early", "shared B changed before warp"),
        (COPIED, "never_releases", "deadlock: warp 0 waits for phase 0 .* lacks 8 arrivals"),
        (COPIED, "changes_sums", "sums changed before warp"),
        (IN_REGISTERS, "changes_registers", "A in registers changed before warp"),
        (COPIED, "skips_last_finish", "ended with a wgmma in flight"),
        (COPIED, "skips_begin", "no begin_products"),
        (STORED, "skips_publish", "was not published"),
    ],
)
def test_a_mistake_is_a_fault_in_every_order(name: str, mistake: str, message: str) -> None:
    for seed in SEEDS:
        with mock_gpus("sm_90", seed=seed):
            with pytest.raises(_native.DriverError, match=message):
                is_right(name, mistake)
            assert is_right(name)


def test_sums_that_are_read_early_are_wrong() -> None:
    with mock_gpus("sm_90"):
        assert not is_right(COPIED, "reads_sums_early")


def test_a_map_that_was_left_out_cannot_be_used() -> None:
    with mock_gpus("sm_90"), pytest.raises(_native.DriverError, match="was not encoded"):
        is_right(COPIED, has_maps=False)


def test_an_aligned_struct_cannot_go_in_a_buffer_without_its_gap() -> None:
    family = Path(warpgroup_probe.__file__).with_suffix("")
    with mock_gpus("sm_90"), pytest.raises(_native.DriverError, match=r"320 bytes .*, not 272"):
        kernels.launch(family, COPIED, torch.zeros(1), 1, 384, struct.pack("320x"))


def test_a_driver_before_cuda_12_opens_and_refuses_only_tensor_maps() -> None:
    child = processes.python(
        f"""
        from tests.mock_device.warpgroups_test import COPIED, _native, is_right, mock_gpus
        with mock_gpus("sm_90", library={str(Cuda.library.with_name("libcuda.so.11"))!r}):
            print(_native.Driver.cuda().device_count())
            try:
                is_right(COPIED)
            except _native.DriverError as error:
                print(error)
        """
    )
    assert child.stdout.splitlines() == [
        "1",
        "cuTensorMapEncodeTiled: this GPU runtime is too old to have it",
    ]
