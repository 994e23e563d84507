"""ZeRO++ on four ranks, as two nodes of two mock GPUs."""

from pathlib import Path
from typing import Any
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.utils import safe_get_full_grad

from tests.mock_device.session import mock_gpus
from tests.support import ranks
from tests.workflows import watching

RANKS = 4


def network() -> torch.nn.Module:
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 64, bias=False), torch.nn.Linear(64, 32, bias=False)
    return torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1])


def loss(model: Any, rank: int, dtype: torch.dtype) -> torch.Tensor:
    """Each rank's gradient has a size of its own, so that leaving one out would show."""
    x = torch.randn(16, 32, generator=torch.Generator().manual_seed(rank)).to(dtype)
    return (model(x) - x.flip(1)).float().square().mean() * (1 + rank)


def _engine(dtype: torch.dtype, option: str | None) -> Any:
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000}
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_clipping": 0,
        "optimizer": {"type": "Adam", "params": {"lr": 0.02}},
        "zero_optimization": zero | ({option: True} if option else {}),
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1},
    }
    return deepspeed.initialize(model=network(), config=config)[0]


def _gradients(rank: int, dtype: torch.dtype) -> list[torch.Tensor]:
    engine = _engine(dtype, "zero_quantized_gradients")
    engine.backward(loss(engine, rank, dtype))
    return [safe_get_full_grad(param).clone() for param in engine.parameters()]


def _losses(rank: int, option: str | None) -> list[float]:
    engine, history = _engine(torch.float16, option), []
    for _ in range(12):
        history.append(loss(engine, rank, torch.float16))
        engine.backward(history[-1])
        engine.step()
    return [each.item() for each in history]


def _on_rank(rank: int, folder: Path) -> None:
    deepspeed.init_distributed()
    results = {}
    gather = deepspeed.comm.comm.cdb.all_gather_function

    def gather_flat(output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any) -> Any:
        return gather(output_tensor.view(-1), input_tensor.view(-1), **options)  # As NCCL would.

    deepspeed.comm.comm.cdb.all_gather_function = gather_flat
    with (
        mock.patch.object(deepspeed.get_accelerator(), "is_fp16_supported", return_value=True),
        mock_gpus("gfx942" if rank % 2 else "gfx1100") as machine,
        watching.no_compiler(),
    ):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            results[str(dtype)] = _gradients(rank, dtype)
        for option in (None, "zero_quantized_weights"):
            results[str(option)] = _losses(rank, option)
    kernels = sorted({launch.kernel for launch in machine.launches})
    torch.save((results, kernels), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    ranks.run(RANKS, _on_rank, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_quantized_gradients_are_the_mean_of_the_ranks(saved, dtype):
    model = network().double()
    (sum(loss(model, rank, torch.float64) for rank in range(RANKS)) / RANKS).backward()
    for results, kernels in saved:
        form = "streamed" if dtype == "float32" else dtype
        assert {f"encode_int4_{form}", "add_int4_streamed", "decode_int4_float16"} <= set(kernels)
        for actual, param in zip(results[f"torch.{dtype}"], model.parameters(), strict=True):
            # Two roundings to 4 bits lose a tenth each. A wrong scale would show in the projection.
            assert 0.01 < (actual - param.grad).norm() / param.grad.norm() < 0.17
            assert (actual * param.grad).sum() / param.grad.square().sum() == pytest.approx(1, 0.03)


def test_quantized_weights_train_as_plain_ones_do(saved):
    for results, kernels in saved:
        plain, quantized = results["None"], results["zero_quantized_weights"]
        assert {"encode_int8_float16", "decode_int8_float16"} <= set(kernels)
        assert quantized[-1] < quantized[0] / 3
        assert quantized != plain
        assert quantized == pytest.approx(plain, rel=0.03)
