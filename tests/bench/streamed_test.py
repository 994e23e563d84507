"""The rows keep their real widths, so that these tests notice if a fast kernel takes them."""

import pytest

from opkiln.bench import _workloads
from opkiln.bench._families import streamed


@pytest.fixture(autouse=True)
def two_rows(monkeypatch):
    for name in ("UNALIGNED_ROWS", "LONG_ROWS"):
        monkeypatch.setattr(_workloads, name, (2, getattr(_workloads, name)[1]))


def fast_kernels(machine):
    """Only these are named for a dtype."""
    return {launch.kernel for launch in machine.launches if launch.kernel.endswith("_bfloat16")}


def test_unaligned_rows(check_benchmark, tiny):
    check_benchmark(streamed.unaligned_rows, "gate_streamed", rows=10)
    assert fast_kernels(tiny) == set()


def test_long_rows(check_benchmark, tiny):
    check_benchmark(streamed.long_rows, "softmax_backward_streamed", rows=7)
    assert fast_kernels(tiny) == {"decode_int8_bfloat16"}  # It only checks the quantizer's result.
