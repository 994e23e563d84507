"""Weight-only FP6 matmul (W6A16), with autograd. The scales are float32 bits, held as int32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opkiln._core import checks, custom_op, launch
from opkiln._core.dtypes import DTYPE_NAMES
from opkiln._core.launch_cache import cached_launch
from opkiln._placement import Placement
from opkiln.ops._fp6 import packing

# The fused kernel decodes the weights again for every 16 tokens. With more tokens than this, the
# weights are decoded once, for torch's matmul.
_MOST_FUSED_TOKENS = 64
_LINEAR_THREADS, _DECODE_THREADS = 512, 64


def _place(
    codes: Tensor, scales: Tensor, features: int, **others: Tensor | None
) -> Placement | None:
    for name, tensor in (("codes", codes), ("scales", scales)):
        checks.check(name, tensor, [torch.int32])
    if scales.dim() != 1 or codes.shape != packing.codes_shape(len(scales), features):
        raise ValueError(
            f"codes {tuple(codes.shape)} and scales {tuple(scales.shape)} are not those of a "
            f"layer with {features} input features."
        )
    return checks.common_place(codes=codes, scales=scales, **others)


def _decode(codes: Tensor, scales: Tensor, features: int, dtype: torch.dtype) -> Tensor:
    place, scales = _place(codes, scales, features), scales.contiguous()
    if place is None or dtype not in DTYPE_NAMES:
        return packing.unpack(codes, scales.view(torch.float32), features).to(dtype).contiguous()
    codes, width = checks.aligned(codes.flatten()), features + -features % checks.ALIGNMENT
    weight = codes.new_empty((len(scales), width), dtype=dtype)
    fields = codes.data_ptr(), scales.data_ptr(), *weight.shape, weight.data_ptr()
    down, across, *_ = packing.codes_shape(*weight.shape)
    name = f"fp6_decode_{DTYPE_NAMES[dtype]}"
    launch.on_gpu(place, name, down * across, _DECODE_THREADS, "Fp6Decode", fields)
    return weight[:, :features].contiguous()


def _fake(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return input.new_empty((*input.shape[:-1], scales.shape[0]))


def _forward(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    features = input.size(-1)
    place, tokens = (
        _place(codes, scales, features, input=input, bias=bias),
        input.numel() // features,
    )
    checks.check_shape("bias", bias, scales.shape, "like scales")
    bias = None if bias is None else checks.dense(bias.to(input.dtype))
    name = "" if place is None else f"fp6_linear_{checks.dtype_name('input', input)}"
    rows, output = input.reshape(tokens, features), _fake(input, codes, scales, bias)
    if place is None or not 0 < tokens <= _MOST_FUSED_TOKENS:
        # torch's `linear` may return a view, which autograd would let nobody change in place.
        weight, product = (
            _decode(codes, scales, features, input.dtype),
            output.view(tokens, len(scales)),
        )
        if bias is None:
            torch.mm(rows, weight.t(), out=product)
        else:
            torch.addmm(bias, rows, weight.t(), out=product)
        return output

    if padding := -features % checks.ALIGNMENT:
        rows = functional.pad(rows, (0, padding))
    rows, words, scales = checks.aligned(rows), checks.aligned(codes.flatten()), scales.contiguous()
    weights = words.data_ptr(), scales.data_ptr(), len(scales), rows.size(1)
    fields = (
        *weights,
        rows.data_ptr(),
        rows.stride(0),
        tokens,
        *map(launch.address, (bias, output)),
    )
    launch.on_gpu(place, name, len(codes) * -(-tokens // 16), _LINEAR_THREADS, "Fp6Linear", fields)
    return output


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.features = inputs[0].shape[-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd sums the bias's gradient over the tokens."""
    input_grad = None
    if ctx.needs_input_grad[0]:
        input_grad = grad @ decode(*ctx.saved_tensors, ctx.features, grad.dtype)
    return input_grad, None, None, grad if ctx.needs_input_grad[3] else None


decode: Callable[..., Tensor] = custom_op.define(
    "fp6_decode(Tensor codes, Tensor scales, SymInt features, ScalarType dtype) -> Tensor",
    _decode,
    lambda codes, scales, features, dtype: codes.new_empty(
        (scales.shape[0], features), dtype=dtype
    ),
)
_FORWARD: Callable[..., Tensor] = custom_op.define(
    "fp6_linear(Tensor input, Tensor codes, Tensor scales, Tensor? bias) -> Tensor",
    _forward,
    _fake,
    _backward,
    _setup_context,
)


@cached_launch
def linear(
    input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, features: int
) -> Tensor:
    """Returns `input @ weight^T + bias`, for the weight that `codes` and `scales` hold."""
    checks.check("input", input)
    if input.dim() == 0 or input.shape[-1] != features:
        raise ValueError(f"input must have the shape (..., {features}), not {tuple(input.shape)}.")
    return _FORWARD(custom_op.narrowed_by_autocast(input), codes, scales, bias)
