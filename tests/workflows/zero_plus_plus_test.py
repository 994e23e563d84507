"""ZeRO++ on four ranks, each with a mock GPU."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from tests.workflows.scripts import zero_plus_plus
from tests.workflows.scripts.zero_plus_plus import RANKS


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    # The CPU accelerator counts LOCAL_SIZE devices in a node.
    common = {"WORLD_SIZE": str(RANKS), "LOCAL_SIZE": "2", "DS_ACCELERATOR": "cpu"}
    common |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    children = [
        subprocess.Popen(
            [sys.executable, zero_plus_plus.__file__, folder],
            env=os.environ | address | common | {"RANK": str(rank), "LOCAL_RANK": str(rank % 2)},
        )
        for rank in range(RANKS)
    ]
    try:
        assert [child.wait(timeout=240) for child in children] == [0] * RANKS
    finally:
        for child in children:
            child.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_quantized_gradients_are_the_mean_of_the_ranks(ranks, dtype):
    model = zero_plus_plus.network().double()
    (
        sum(zero_plus_plus.loss(model, rank, torch.float64) for rank in range(RANKS)) / RANKS
    ).backward()
    for results, kernels in ranks:
        form = "streamed" if dtype == "float32" else dtype
        assert {f"encode_int4_{form}", "add_int4_streamed", "decode_int4_float16"} <= set(kernels)
        for actual, param in zip(results[f"torch.{dtype}"], model.parameters(), strict=True):
            # Two roundings to 4 bits lose a tenth each. A wrong scale would show in the projection.
            assert 0.01 < (actual - param.grad).norm() / param.grad.norm() < 0.17
            assert (actual * param.grad).sum() / param.grad.square().sum() == pytest.approx(1, 0.03)


def test_quantized_weights_train_as_plain_ones_do(ranks):
    for results, kernels in ranks:
        plain, quantized = results["None"], results["zero_quantized_weights"]
        assert {"encode_int8_float16", "decode_int8_float16"} <= set(kernels)
        assert quantized[-1] < quantized[0] / 3
        assert quantized != plain
        assert quantized == pytest.approx(plain, rel=0.03)
