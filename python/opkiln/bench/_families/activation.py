"""The activations and bias additions beside torch's, Liger's and DeepSpeed's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opkiln import ops
from opkiln.bench import _op_benchmark, _peers
from opkiln.bench._families._row_ops import (
    DTYPES,
    beside_torch,
    input_shapes,
    into_new_tensors,
    with_liger,
)
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._settings import Settings

ON_GPU = ["activations", "spatial"]

_GELU_TANH, _GEGLU, _SWIGLU = 0, 3, 5  # DeepSpeed's codes.


def bias_gelu_benchmark(activation: str) -> OpBenchmark:
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return beside_torch(
        f"bias+{activation}",
        *(1, 1, 2),
        lambda x, bias: functional.gelu(x + bias, approximate=approximate),
        lambda x, bias: ops.bias_activation(x, bias, activation),
    )


def swiglu_benchmark(notes: list[str]) -> OpBenchmark:
    benchmark = beside_torch("SwiGLU", 2, 0, 3, lambda g, up: functional.silu(g) * up, ops.swiglu)
    return with_liger(benchmark, notes, "swiglu", "LigerSiLUMulFunction")


def _geglu(notes: list[str]) -> OpBenchmark:
    benchmark = beside_torch(
        "GeGLU",
        *(2, 0, 3),
        lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
        lambda gate, up: ops.geglu(gate, up, "tanh"),
    )
    return with_liger(benchmark, notes, "geglu", "LigerGELUMulFunction")


def _in_place(module: Any) -> Contender:
    def call(x: Tensor, bias: Tensor) -> Tensor:
        module.bias_activation(x, bias, _GELU_TANH)
        return x

    return Contender(call, lambda x, bias: (x.clone(), bias))


def _interleaved(module: Any, code: int) -> Contender:
    def prepare(gate: Tensor, up: Tensor) -> Sequence[Tensor]:
        return torch.empty_like(gate), torch.stack([gate, up], dim=-1).flatten(-2)

    return into_new_tensors(module.gated_activation, 1, None, code)._replace(prepare=prepare)


def beside_deepspeed(settings: Settings, notes: list[str]) -> list[OpBenchmark]:
    with_tanh, swiglu, geglu = (
        bias_gelu_benchmark("gelu_tanh"),
        swiglu_benchmark(notes),
        _geglu(notes),
    )
    for name, module in _peers.modules(settings, "inference_core_ops", notes).items():
        with_tanh.contenders[name] = _in_place(module)
        swiglu.contenders[name] = _interleaved(module, _SWIGLU)
        geglu.contenders[name] = _interleaved(module, _GEGLU)
    return [with_tanh, swiglu, geglu]


def activations(settings: Settings) -> Outcomes:
    notes: list[str] = []
    for benchmark in (bias_gelu_benchmark("gelu"), *beside_deepspeed(settings, notes)):
        yield from _op_benchmark.on_each_matrix(settings, benchmark, *DTYPES)
    yield from notes


def spatial_benchmark(settings: Settings, notes: list[str]) -> OpBenchmark:
    def formula(x: Tensor, other: Tensor, bias: Tensor) -> Tensor:
        return x + bias + other

    contenders = {
        name: Contender(
            module.nhwc_bias_add_add, lambda x, other, bias: (x[None], bias, other[None])
        )
        for name, module in _peers.modules(settings, "spatial_inference", notes).items()
    }
    contenders["torch"] = Contender(formula)
    return OpBenchmark("bias+add", input_shapes(2, 1), formula, lambda size: 3 * size, contenders)


def spatial(settings: Settings) -> Outcomes:
    notes: list[str] = []
    yield from _op_benchmark.on_each_matrix(settings, spatial_benchmark(settings, notes), "float16")
    yield from notes
