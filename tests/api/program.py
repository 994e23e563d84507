"""A program written against 0.1.0, which calls every function and class that it had.

Run as a script, this saves its results on the CPU to the path given. saved/0.1.0/results.pt was
written that way by 0.1.0. What the program does must therefore never change.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln import nn, ops, optim

Put = Callable[[Tensor], Tensor]
COLUMNS = 32


def values(*shape: int, phase: float = 0.0, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns varied numbers that do not depend on torch's random generator."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (steps.square() * 0.37 + phase).sin().to(dtype).view(shape)


def _with_gradients(put: Put, function: Callable[..., Any], *given: Tensor) -> list[Tensor]:
    inputs = [put(each).requires_grad_() for each in given]
    result = function(*inputs)
    outputs = result if isinstance(result, tuple) else (result,)
    grads = [put(values(*each.shape, phase=9, dtype=each.dtype)) for each in outputs]
    return [*(each.detach() for each in outputs), *torch.autograd.grad(outputs, inputs, grads)]


def row_ops(put: Put) -> dict[str, Any]:
    x, y, shape = values(3, COLUMNS), values(3, COLUMNS, phase=1), (COLUMNS,)
    w, b = values(COLUMNS, phase=2), values(COLUMNS, phase=3)
    calls = {
        "rms_norm": (lambda x, w: ops.rms_norm(x, shape, w, 0.1), x, w),
        "rms_norm's defaults": (lambda x: ops.rms_norm(x, COLUMNS), x / 1000),
        "layer_norm": (lambda x, w, b: ops.layer_norm(x, shape, w, b, 0.1), x, w, b),
        "layer_norm's defaults": (lambda x: ops.layer_norm(x, COLUMNS), x / 100),
        "add_rms_norm": (lambda x, y, w: ops.add_rms_norm(x, y, shape, w), x.half(), y, w),
        "add_layer_norm": (lambda x, y, w, b: ops.add_layer_norm(x, y, shape, w, b), x, y, w, b),
        "softmax": (lambda x: ops.softmax(x, 0, dtype=torch.float32), x.half()),
        "swiglu": (ops.swiglu, x, y),
        "geglu": (ops.geglu, x, y),
        "geglu with tanh": (lambda x, y: ops.geglu(x, y, "tanh"), x, y),
    }
    for name in ("identity", "relu", "silu", "gelu", "gelu_tanh"):
        calls[name] = (lambda x, b, name=name: ops.bias_activation(x, b, name), x, b)
    return {name: _with_gradients(put, *call) for name, call in calls.items()}


def attention(put: Put) -> dict[str, Any]:
    layout = put(torch.tensor([[1, 0], [1, 1]]))

    def evoformer(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, pairs: Tensor) -> Tensor:
        return ops.evoformer_attention(q, k, v, mask_bias=mask, pair_bias=pairs)

    def block_sparse(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, pairs: Tensor) -> Tensor:
        return ops.block_sparse_attention(
            q, k, v, layout, 16, mask_bias=mask, pair_bias=pairs, scale=0.5
        )

    calls = {
        evoformer: [*[(1, 2, 5, 2, 8)] * 3, (1, 2, 1, 1, 5), (1, 1, 2, 5, 5)],
        block_sparse: [*[(1, 1, 20, 8)] * 3, (1, 1, 1, 20), (1, 1, 20, 20)],
    }
    return {
        function.__name__: _with_gradients(
            put, function, *(values(*each, phase=i).half() for i, each in enumerate(shapes))
        )
        for function, shapes in calls.items()
    }


def quantizers(put: Put) -> dict[str, Any]:
    x = put(values(2, COLUMNS))
    formats = "int8", "int4", "e4m7", "e4m3", "e5m2", "e3m2", "e2m1"
    packed = {name: ops.quantize(x, name, group_size=16) for name in formats}
    packed["with offsets"] = ops.quantize(x, symmetric=False)
    return {
        name: [each.codes, each.scales, ops.dequantize(each.to(x.device))]
        for name, each in packed.items()
    }


def modules(put: Put) -> dict[str, Any]:
    model = torch.nn.Sequential(
        nn.LayerNorm(COLUMNS), torch.nn.Linear(COLUMNS, 8), nn.RMSNorm(8), torch.nn.Linear(8, 3)
    )
    for phase, param in enumerate(model.parameters()):
        param.data = put(values(*param.shape, phase=phase).half())
    alone = nn.FP6Linear.from_linear(model[1])
    nn.convert_to_fp6(model, skip=["3"])
    return {
        "weights": alone.dequantize(),
        "state": dict(model.state_dict()),
        "model": _with_gradients(put, model, values(3, COLUMNS).half()),
    }


def optimizers(put: Put) -> dict[str, Any]:
    results = {}
    for kind in (optim.Adagrad, optim.Adam, optim.AdamW, optim.Lamb, optim.Lion):
        for options in ({}, {"weight_decay": 0.5, "max_grad_norm": 1.0, "maximize": True}):
            param = torch.nn.Parameter(put(values(5) / 100))
            optimizer = kind([param], **options)
            for phase in range(1, 4):
                param.grad = put(values(5, phase=phase))
                optimizer.step()
            state = optimizer.state_dict()["state"]
            results[f"{kind.__name__} {options}"] = [param.detach(), state]
    return results


def errors(put: Put) -> dict[str, str]:
    """Returns the built-in class by which a program would catch each mistake."""
    x, heads = put(values(2, COLUMNS)), put(values(1, 1, 16, 8).half())
    layout, params = put(torch.ones(1, 1, dtype=torch.bool)), [torch.nn.Parameter(x)]
    mistakes = {
        "a list for a tensor": lambda: ops.swiglu([1.0], x),
        "integers": lambda: ops.rms_norm(x.int(), COLUMNS),
        "another width": lambda: ops.layer_norm(x, 7),
        "another residual": lambda: ops.add_rms_norm(x, x[:1], COLUMNS),
        "a negative eps": lambda: ops.rms_norm(x, COLUMNS, eps=-1.0),
        "no such dimension": lambda: ops.softmax(x, 2),
        "no such activation": lambda: ops.bias_activation(x, None, "tanh"),
        "no such approximation": lambda: ops.geglu(x, x, "erf"),
        "no such format": lambda: ops.quantize(x, "int3"),
        "uneven groups": lambda: ops.quantize(x, group_size=7),
        "a float for a group's size": lambda: ops.quantize(x, group_size=16.0),
        "floats with offsets": lambda: ops.quantize(x, "e4m3", symmetric=False),
        "a tensor for codes": lambda: ops.dequantize(x),
        "four dimensions": lambda: ops.evoformer_attention(heads, heads, heads),
        "two dtypes": lambda: ops.block_sparse_attention(heads, heads.float(), heads, layout, 16),
        "uneven blocks": lambda: ops.block_sparse_attention(heads, heads, heads, layout, 17),
        "no linear layer": lambda: nn.FP6Linear.from_linear(torch.nn.ReLU()),
        "no parameters": lambda: optim.Adam([]),
        "a negative rate": lambda: optim.Lion(params, lr=-1.0),
        "a beta of 1": lambda: optim.AdamW(params, betas=(1.0, 0.5)),
        "state in integers": lambda: optim.Lamb(params, state_dtype=torch.int8),
    }
    caught = {}
    for name, mistake in mistakes.items():
        try:
            mistake()
        except Exception as error:
            kinds = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            caught[name] = next(kinds).__name__
    return caught


PARTS = row_ops, attention, quantizers, modules, optimizers

if __name__ == "__main__":
    torch.save({part.__name__: part(torch.clone) for part in (*PARTS, errors)}, sys.argv[1])
