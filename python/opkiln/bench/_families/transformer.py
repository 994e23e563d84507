"""A training step of DeepSpeed's BERT layer, beside its own op and torch's layer."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opkiln.bench import _op_benchmark, _peers, _workloads
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._settings import Settings
from opkiln.bench._workloads import Shape

ON_GPU = ["bert-layer"]

_DROPOUT = 0.1


def _step(forward: Callable[[Tensor], Tensor], layer: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """The step finds every gradient, and returns the input's."""
    parameters = list(layer.parameters())

    def step(input: Tensor, grad: Tensor) -> Tensor:
        input = input.detach().requires_grad_()
        return torch.autograd.grad(forward(input), [input, *parameters], grad)[0]

    return step


def _torchs_step(weights: Sequence[Tensor], mask: Tensor, dropout: float) -> Callable[..., Tensor]:
    inner, width = weights[4].shape
    gelu = functools.partial(functional.gelu, approximate="tanh")
    layer = torch.nn.TransformerEncoderLayer(
        width, width // _workloads.BERT_HEAD_SIZE, inner, dropout, gelu, 1e-12, batch_first=True
    ).to(weights[0])
    layer.dropout.p = 0.0  # BERT has no dropout after the activation.
    layer.load_state_dict(dict(zip(layer.state_dict(), weights, strict=True)))
    return _step(functools.partial(layer, src_key_padding_mask=mask.to(weights[0])), layer)


def _deepspeeds_step(
    module: Any, weights: Sequence[Tensor], mask: Tensor, dropout: float
) -> Callable[..., Tensor]:
    front_end = importlib.import_module("deepspeed.ops.transformer.transformer")
    inner, width = weights[4].shape
    sizes = len(mask), width, inner, width // _workloads.BERT_HEAD_SIZE
    config = front_end.DeepSpeedTransformerConfig(
        *sizes, dropout, dropout, 1, 0.02, fp16=mask.dtype == torch.float16, pre_layer_norm=False
    )
    vars(front_end)["transformer_cuda_module"] = module
    layer = front_end.DeepSpeedTransformerLayer(config).to(weights[0])
    # These are DeepSpeed's names, in the order of torch's parameters.
    names = [
        part + kind
        for part in ("attn_qkv", "attn_o", "inter_", "output_", "attn_n", "norm_")
        for kind in "wb"
    ]
    layer.load_state_dict(dict(zip(names, weights, strict=True)))

    def forward(input: Tensor) -> Any:
        vars(front_end)["transformer_cuda_module"] = module
        return layer(input, mask[:, None, None])

    return _step(forward, layer)


def _bert_benchmark(
    modules: dict[str, Any], shape: Shape, dtype: torch.dtype, device: torch.device
) -> OpBenchmark:
    torch.manual_seed(0)
    start = torch.nn.TransformerEncoderLayer(shape[2], 1, 4 * shape[2]).to(device, dtype)
    weights, mask = (
        [*start.state_dict().values()],
        torch.zeros(shape[:2], dtype=dtype, device=device),
    )
    makers: dict[str, Callable[..., Callable[..., Tensor]]] = {
        name: functools.partial(_deepspeeds_step, module) for name, module in modules.items()
    }
    contenders = {
        name: Contender(make(weights, mask, 0.0), timed=make(weights, mask, _DROPOUT))
        for name, make in (makers | {"torch": _torchs_step}).items()
    }
    formula = _torchs_step([each.double() for each in weights], mask, 0.0)
    benchmark = OpBenchmark("BERT layer", lambda shape: [shape] * 2, formula, None, contenders)
    return benchmark._replace(is_short=False, notes_memory=True)


def bert_layer(settings: Settings) -> Outcomes:
    notes: list[str] = []
    for dtype in _op_benchmark.first_chosen(settings, "float16", "float32"):
        if modules := _peers.required_modules(settings, "transformer", notes):
            for shape in _workloads.BERT_LARGE:
                benchmark = _bert_benchmark(modules, shape, dtype, settings.gpu.device)
                yield from _op_benchmark.run(settings, benchmark, shape, dtype)
    yield from notes
