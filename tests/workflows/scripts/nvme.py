"""One rank of ZeRO-3, in memory and on NVMe. It saves its results in the given folder."""

import contextlib
import gc
import io
import re
import runpy
import sys
from pathlib import Path
from typing import Any

import deepspeed
import torch

from tests.workflows import engines, watching

WIDTH, LAYERS, STEPS = 768, 3, 4  # A shard under 1 MiB would never leave memory.


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(
            torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().mean()


def config(folder: Path | None, *, is_pipelined: bool = False) -> dict[str, Any]:
    result = engines.config(3, rule="AdamW", offload=True)
    # DeepSpeed 0.20 does not restore the step count from a checkpoint of NVMe offload.
    result["optimizer"]["params"] |= {"lr": 1e-3, "bias_correction": False}
    zero = result["zero_optimization"]
    zero |= {"reduce_bucket_size": WIDTH**2, "sub_group_size": WIDTH**2 // 2}
    zero |= {"stage3_max_reuse_distance": 0, "offload_param": {"device": "cpu"}}
    if folder:
        place = {"device": "nvme", "nvme_path": str(folder), "buffer_count": 12}
        zero["offload_param"] = place | {"max_in_cpu": 0, "buffer_size": 2 * WIDTH**2}
        pipeline = {"pipeline_read": is_pipelined, "pipeline_write": is_pipelined}
        zero["offload_optimizer"] = place | pipeline
    return result


def losses(engine: Any, steps: range) -> list[float]:
    results = []
    for step in steps:
        generator = torch.Generator().manual_seed(2 * step + torch.distributed.get_rank())
        engine.backward(loss := engine(torch.randn(4, WIDTH, generator=generator)))
        engine.step()
        results.append(loss.item())
    return results


def gathered(param: torch.Tensor) -> torch.Tensor:
    """Of several gathers, 0.17.5 waits only for the last, and gloo's end in any order."""
    with deepspeed.zero.GatheredParameters(param):
        return param.detach().clone()


def outcome(engine: Any, steps: range) -> dict[str, Any]:
    def bytes_from_the_drive() -> int:
        return int(re.findall(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])

    before = bytes_from_the_drive()
    result = {"losses": losses(engine, steps), "read": bytes_from_the_drive() - before}
    return result | {"weights": [gathered(param) for param in engine.module.parameters()]}


def save_fast(path: Path) -> None:
    from deepspeed.io import FastFileWriter, FastFileWriterConfig

    handle = deepspeed.ops.op_builder.AsyncIOBuilder().load().aio_handle()
    pinned = handle.new_cpu_locked_tensor(2**20, torch.empty(0, dtype=torch.uint8))
    writer = FastFileWriter(str(path), FastFileWriterConfig(handle, pinned))
    torch.save(Model().state_dict(), writer, _use_new_zipfile_serialization=False)
    writer.close()


def stand_in_for_a_gpu(accelerator: Any) -> None:
    accelerator.is_fp16_supported = lambda: True  # The swapper asks, whatever the dtype.
    if deepspeed.__version__ != "0.20.3":  # Older releases need pinned buffers, but cannot pin.
        handle = deepspeed.ops.op_builder.AsyncIOBuilder().load().aio_handle()
        accelerator.is_pinned = handle.is_pinned
        accelerator.pin_memory = lambda tensor, align_bytes=1: (
            handle.new_cpu_locked_tensor(tensor.numel(), tensor).view_as(tensor).copy_(tensor)
        )


def main() -> None:
    folder = Path(sys.argv[-1])
    stand_in_for_a_gpu(deepspeed.get_accelerator())
    deepspeed.init_distributed()
    gc.freeze()  # DeepSpeed collects a dozen times for each engine.
    rank = torch.distributed.get_rank()

    def start(*args: Any, **kwargs: Any) -> Any:
        # Swap files are named for the parameters' ids, so those restart as in a new process.
        deepspeed.zero.Init.param_id = 0
        settings, model = config(*args, **kwargs), Model()
        return deepspeed.initialize(
            model=model, model_parameters=model.parameters(), config=settings
        )[0]

    results = {"memory": outcome(start(None), range(STEPS))}
    results["nvme"] = outcome(start(folder / "nvme"), range(STEPS))
    results["pipelined"] = outcome(start(folder / "pipelined", is_pipelined=True), range(STEPS))
    if deepspeed.__version__ == "0.20.3":  # The others would copy both ranks' files to one folder.
        losses(stopped := start(folder / "stopped"), range(2))
        stopped.save_checkpoint(folder / "checkpoint")
        # Until it has taken a step, DeepSpeed does not know that there are moments to read.
        losses(resumed := start(folder / "resumed"), range(99, 100))
        resumed.load_checkpoint(folder / "checkpoint")
        results["resumed"] = outcome(resumed, range(2, STEPS))

    deepspeed.comm.inference_all_reduce(total := torch.tensor([rank + 1.0]))
    results["sum"] = total.item(), "memfd:opkiln-" in Path("/proc/self/maps").read_text()
    if deepspeed.__version__ != "0.14.5":
        save_fast(folder / f"fast{rank}.pt")
    with contextlib.redirect_stdout(io.StringIO()) as report:
        runpy.run_module("deepspeed.env_report")["op_report"]()
    results["report"] = re.sub(r"\x1b\[\d+m", "", report.getvalue())
    results["version"] = deepspeed.__version__
    results["has_libaio"] = "libaio" in Path("/proc/self/maps").read_text()
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with watching.no_compiler():
        main()
