"""Random-LTD's gather beside DeepSpeed's and torch's. It keeps every second token."""

import torch
from torch import Tensor

from opkiln.bench import _op_benchmark, _peers
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._settings import Settings

ON_GPU = ["tokens"]


def _with_positions(x: Tensor) -> tuple[Tensor, Tensor, bool]:
    return x[None], torch.arange(0, len(x), 2, dtype=torch.int32, device=x.device)[None], True


def gather_benchmark(settings: Settings, notes: list[str]) -> OpBenchmark:
    contenders = {
        name: Contender(module.token_gather, _with_positions)
        for name, module in _peers.modules(settings, "random_ltd", notes).items()
    }
    contenders["torch"] = Contender(
        lambda x, kept, _: x[0].index_select(0, kept[0]), _with_positions
    )
    return OpBenchmark(
        "gather", lambda shape: [shape], lambda x: x[::2], lambda size: size, contenders
    )


def tokens(settings: Settings) -> Outcomes:
    notes: list[str] = []
    benchmark = gather_benchmark(settings, notes)
    yield from _op_benchmark.on_each_matrix(settings, benchmark, "bfloat16", "float16", "float32")
    yield from notes
