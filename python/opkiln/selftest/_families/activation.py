"""The activations and DeepSpeed's bias additions, against torch's formulas in float64."""

import functools

import torch
from torch.nn import functional

from opkiln import ops
from opkiln.deepspeed._ops.spatial_inference import nhwc_bias_add_bias_add
from opkiln.ops._activation import lean_gated
from opkiln.selftest._check import Checks
from opkiln.selftest._families._row_ops import (
    HALVES,
    check_rounded,
    forward_and_backward,
    on_device_and_exact,
    random_inputs,
)


def activation(device: torch.device) -> Checks:
    yield from forward_and_backward(
        "bias and gelu",
        device,
        lambda x, bias: ops.bias_activation(x, bias, "gelu"),
        lambda x, bias: functional.gelu(x + bias),
        (1, 1),
        2,
    )
    yield from forward_and_backward(
        "swiglu", device, ops.swiglu, lambda g, u: functional.silu(g) * u, (2, 0)
    )
    lean = functools.partial(lean_gated, function="silu")
    yield from forward_and_backward(
        "lean swiglu", device, lean, lambda g, u: functional.silu(g) * u, (2, 0), 1
    )


def spatial_inference(device: torch.device) -> Checks:
    for dtype in (torch.float32, *HALVES):
        (x, other, bias, other_bias), exact = on_device_and_exact(
            device, random_inputs(dtype, 48, 2, 2)
        )
        actual = nhwc_bias_add_bias_add(x, bias, other, other_bias)
        yield check_rounded("spatial_inference", actual, exact[0] + exact[1] + exact[2] + exact[3])
