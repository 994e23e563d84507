"""Dropout with a bias and a residual: `dropout(input + bias) + residual`, on a GPU or the CPU.

The mask is a function of a key, which is one int64 on the device, and of each element's row and
column. It is never stored, and the backward pass draws it again from the key.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln._core import checks, custom_op
from opkiln._core.plan import Plan
from opkiln._core.row_kernels import RowKernels
from opkiln._core.tensor_spec import AnyTensor, TensorSpec

_KEYS, _HASHES = 2**62, 2**32


def new_keys(count: int, device: torch.device) -> Tensor:
    """Draws keys from torch's generator, which checkpointing restores and a graph advances."""
    return torch.randint(_KEYS, (count,), device=device)


def draw_keys(plan: Plan, count: int) -> TensorSpec:
    """Plans to draw the keys that `new_keys` would."""
    plan.call(Tensor.random_, keys := plan.new((count,), torch.int64), 0, _KEYS)
    return keys


def randomness(plan: Plan, key: TensorSpec | None, ratio: float) -> dict[str, Any]:
    """Checks the key and the ratio, and returns a `Randomness` struct."""
    if not 0 <= ratio <= 1:
        raise ValueError(f"ratio must be between 0 and 1, not {ratio}.")
    if ratio > 0 if key is None else key.dtype != torch.int64 or key.numel() != 1:
        raise ValueError("seed must be a tensor of one int64; only a ratio of 0 needs none.")
    return {
        "key": key and plan.dense(key),
        "threshold": min(round(ratio * _HASHES), _HASHES - 1),
        "scale": 1 / (1 - ratio) if ratio < 1 else 0.0,
    }


def drop(
    plan: Plan,
    input: TensorSpec,
    bias: TensorSpec | None,
    residual: TensorSpec | None,
    key: TensorSpec | None,
    ratio: float,
    output: TensorSpec,
) -> None:
    """Writes a contiguous `output` of any dtype. The other tensors' shapes are checked."""
    fields = randomness(plan, key, ratio)
    if not input.numel():
        return
    RowKernels("dropout", "dropout" if residual is None else "dropout_add").launch(
        plan,
        input.numel() // input.size(-1),
        input.size(-1),
        input=input,
        residual=residual,
        output=output,
        bias=bias,
        randomness=fields,
    )


def _dtype(input: AnyTensor, residual: AnyTensor | None) -> torch.dtype:
    return input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)


def _forward(
    plan: Plan,
    input: TensorSpec,
    bias: TensorSpec | None,
    residual: TensorSpec | None,
    seed: TensorSpec | None,
    ratio: float,
) -> TensorSpec:
    checks.check("input", input)
    if not input.dim():
        raise ValueError("input must have a dimension of channels, and is a scalar.")
    checks.check_shape("bias", bias, input.shape[-1:], "with a value for each channel")
    checks.check_shape("residual", residual, input.shape, "like input")
    output = plan.new_like(input, _dtype(input, residual))
    drop(plan, input, bias, residual, seed, ratio, output)
    return output


def _fake(input: Tensor, bias: object, residual: Tensor | None, *_: object) -> Tensor:
    return input.new_empty(input.shape, dtype=_dtype(input, residual))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *_, key, ctx.ratio = inputs
    ctx.save_for_backward(key)


def _backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd sums the bias's gradient over the rows."""
    (key,) = ctx.saved_tensors
    dropped = dropout(output_grad, None, None, key, ctx.ratio) if ctx.ratio else output_grad
    grads = zip((dropped, dropped, output_grad), ctx.needs_input_grad, strict=False)
    return *(grad if is_needed else None for grad, is_needed in grads), None, None


dropout: Callable[..., Tensor] = custom_op.define(
    "dropout(Tensor input, Tensor? bias, Tensor? residual, Tensor? seed, float ratio) -> Tensor",
    _forward,
    _fake,
    _backward,
    _setup_context,
)
