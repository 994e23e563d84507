"""Every kernel of the norms and softmax, and DeepSpeed's ops built on them, against float64."""

from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from opkiln import ops
from opkiln.deepspeed._ops import stochastic_transformer as stochastic_transformer_op
from opkiln.deepspeed._ops import transformer as transformer_op
from opkiln.deepspeed._ops.inference_core_ops import (
    cuda_wf6af16_linear,
    gated_activation,
    preprocess_weight,
    rms_pre_norm,
)
from opkiln.selftest._check import Check, Checks
from opkiln.selftest._families._row_ops import (
    HALVES,
    ROWS,
    check_rounded,
    forward_and_backward,
    on_device_and_exact,
    random_inputs,
)

_EPS = 1e-3
_WIDTH, _HEADS = 24, 3  # The size of the transformer layer.


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + _EPS).sqrt() * weight


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _rms_norm(x - x.mean(-1, keepdim=True), weight) + bias


def norm(device: torch.device) -> Checks:
    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return ops.rms_norm(x, weight.shape, weight, _EPS)

    def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.add_layer_norm(x, residual, weight.shape, weight, bias, _EPS)[0]

    yield from forward_and_backward("rms_norm", device, rms_norm, _rms_norm, (1, 1))
    yield from forward_and_backward(
        "add_layer_norm", device, add_layer_norm, lambda x, r, *w: _layer_norm(x + r, *w), (2, 2)
    )
    yield from forward_and_backward(
        "softmax", device, lambda x: ops.softmax(x, -1), lambda x: x.softmax(-1), (1, 0), 2
    )


def inference_core_ops(device: torch.device) -> Checks:
    for dtype in (torch.float32, *HALVES):
        (x, residual, weight), exact = on_device_and_exact(device, random_inputs(dtype, 48, 2, 1))
        gated = x.new_empty(ROWS, 24)
        gated_activation(gated, x, weight, 3)
        gate, up = (exact[0] + exact[2]).view(ROWS, 24, 2).unbind(-1)
        expected = functional.gelu(gate, approximate="tanh") * up
        yield check_rounded("inference_core_ops gated_activation", gated, expected)

        rms_pre_norm(x, residual, x, residual, weight, _EPS)
        total = exact[0] + exact[1]
        yield check_rounded("inference_core_ops rms_pre_norm", x, _rms_norm(total, exact[2]))
        yield check_rounded("inference_core_ops rms_pre_norm, sum", residual, total)

    # The whole numbers up to 8 are values of FP6.
    weight, x = torch.randint(-8, 9, (70, 136)).half(), torch.randn(ROWS, 136).half()
    scales = (2.0 ** -torch.randint(8, (70,))).half()
    output = x.new_zeros((ROWS, 70)).to(device, copy=True)
    tensors = (each.to(device, copy=True) for each in (x, *preprocess_weight(weight), scales))
    cuda_wf6af16_linear(output, *tensors, None, 70, ROWS, 136, 1)
    expected = x.double() @ weight.double().t() * scales.double()
    yield Check("inference_core_ops cuda_wf6af16_linear", output, expected, 1e-4)


def _layer(name: str, op: ModuleType, device: torch.device) -> Checks:
    plain = torch.nn.TransformerEncoderLayer(
        _WIDTH, _HEADS, 40, 0.0, torch.nn.GELU("tanh"), batch_first=True
    )
    x, grad = torch.randn(2, 2, 5, _WIDTH)
    parts = plain.self_attn, plain.norm1, plain.linear1, plain.linear2, plain.norm2
    tensors = x, torch.zeros(2, 1, 1, 5), *(p for part in parts for p in part.parameters())
    op.create_transformer_layer_fp32(0, 2, _WIDTH, _HEADS, 40, 0.0, 0.0, 1e-5, 0, *[False] * 6)
    results = op.forward_fp32(0, *(each.detach().to(device, copy=True) for each in tensors), True)
    input_grad, *_ = op.backward_fp32(0, grad.to(device, copy=True), *results)

    exact = x.double().requires_grad_()
    expected = plain.double()(exact)
    yield Check(name, results[0], expected.detach(), 1e-4)
    (exact_grad,) = torch.autograd.grad(expected, exact, grad)
    yield Check(f"{name}, gradient", input_grad, exact_grad, 1e-4)


def transformer(device: torch.device) -> Checks:
    return _layer("transformer", transformer_op, device)


def stochastic_transformer(device: torch.device) -> Checks:
    return _layer("stochastic_transformer", stochastic_transformer_op, device)
