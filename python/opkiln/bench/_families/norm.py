"""The norms beside torch's, Liger's and DeepSpeed's."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional

from opkiln import ops
from opkiln.bench import _op_benchmark, _peers
from opkiln.bench._families._row_ops import (
    DTYPES,
    Function,
    beside_torch,
    into_new_tensors,
    with_liger,
)
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import OpBenchmark
from opkiln.bench._settings import Settings

ON_GPU = ["norms", "backward"]


_EPS = 1e-5


def rms_norm_benchmark(notes: list[str]) -> OpBenchmark:
    def through(rms_norm: Function) -> Function:
        return lambda x, w: rms_norm(x, w.shape, w, _EPS)

    benchmark = beside_torch(
        "RMSNorm", 1, 1, 2, through(functional.rms_norm), through(ops.rms_norm)
    )
    # By default, Liger's backward pass would overwrite the gradient that it is given.
    return with_liger(
        benchmark, notes, "rms_norm", "LigerRMSNormFunction", _EPS, 0.0, "llama", False
    )


def layer_norm_benchmark(notes: list[str]) -> OpBenchmark:
    def through(layer_norm: Function) -> Function:
        return lambda x, w, b: layer_norm(x, w.shape, w, b, _EPS)

    functions = through(functional.layer_norm), through(ops.layer_norm)
    benchmark = beside_torch("LayerNorm", 1, 2, 2, *functions)
    return with_liger(benchmark, notes, "layer_norm", "LigerLayerNormFunction", _EPS)


def _add_rms_norm(notes: list[str]) -> OpBenchmark:
    def formula(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return functional.rms_norm(total, w.shape, w, _EPS), total

    benchmark = beside_torch(
        "add+RMSNorm", 2, 1, 4, formula, lambda x, r, w: ops.add_rms_norm(x, r, w.shape, w, _EPS)
    )
    return with_liger(benchmark, notes, "fused_add_rms_norm", "LigerFusedAddRMSNormFunction", _EPS)


def beside_deepspeed(settings: Settings, notes: list[str]) -> Iterator[OpBenchmark]:
    modules = _peers.modules(settings, "inference_core_ops", notes)
    for benchmark, function, outputs in (
        (rms_norm_benchmark(notes), "rms_norm", 1),
        (layer_norm_benchmark(notes), "layer_norm", 1),
        (_add_rms_norm(notes), "rms_pre_norm", 2),
    ):
        for name, module in modules.items():
            benchmark.contenders[name] = into_new_tensors(getattr(module, function), outputs, _EPS)
        yield benchmark


def norms(settings: Settings) -> Outcomes:
    notes: list[str] = []
    for benchmark in beside_deepspeed(settings, notes):
        yield from _op_benchmark.on_each_matrix(settings, benchmark, *DTYPES)
    yield from notes


def backward(settings: Settings) -> Outcomes:
    notes: list[str] = []
    for benchmark in (rms_norm_benchmark(notes), layer_norm_benchmark(notes)):
        both_ways = _op_benchmark.with_backward(benchmark, lambda size: 5 * size)
        yield from _op_benchmark.on_each_matrix(settings, both_ways, *DTYPES)
    yield from notes
