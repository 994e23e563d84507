"""ZeRO++ on four ranks, each with a mock GPU."""

import pytest
import torch

from tests.support import processes
from tests.workflows.scripts import zero_plus_plus
from tests.workflows.scripts.zero_plus_plus import RANKS


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    assert processes.ranks(RANKS, zero_plus_plus.__file__, folder) == [0] * RANKS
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
