"""The steps that the layer's passes are written in, and the two ways to take them.

`Planned` adds each step to a plan. `Dispatched` calls an op for it, which torch can differentiate,
count and compile. Both run the same kernels.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import Shape
from opkiln.deepspeed._ops.transformer import torch_attention
from opkiln.deepspeed._ops.transformer.arguments import Settings
from opkiln.deepspeed._ops.transformer.subgraph import are_hooks_disabled
from opkiln.ops import _activation, _dropout, _norm, _self_attention
from opkiln.ops._column_sums import column_sums
from opkiln.ops._self_attention import SelfAttention

Value = Any  # A tensor for `Dispatched`, and a TensorSpec for `Planned`. An absent one is None.
DType = torch.dtype | None  # That of a gradient, or None if the gradient is not wanted.

_GELU = "gelu_tanh"
_linear = torch._C._nn.linear  # ZeRO-3 replaces `functional.linear` with an autograd node.


class Dispatched:
    def keep(self, **values: Value) -> None:
        """Saves values for the layer's own backward pass. Here, each op saves what it needs."""

    def recomputed_if(self, is_wanted: bool, function: Callable[[Value], Any], x: Value) -> Any:
        """Calls a function that saves nothing but its argument if `is_wanted`.

        Recomputation stops once the backward pass has what it needs, so a product that ends the
        function is not repeated.
        """
        if is_wanted and torch.is_grad_enabled() and not are_hooks_disabled():
            return checkpoint(function, x, use_reentrant=False, preserve_rng_state=False)
        return function(x)

    def as_rows(self, x: Value) -> Value:
        batch, tokens, width = x.shape
        return x.reshape(batch * tokens, width)

    def reshaped(self, x: Value, shape: Shape) -> Value:
        """Returns the result of a step as the layer's output."""
        return x.view(shape)

    def converted(self, x: Value, dtype: torch.dtype) -> Value:
        return x.to(dtype)

    def linear(self, x: Value, weight: Value, bias: Value = None) -> Value:
        return functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    def product(self, a: Value, b: Value, onto: Value = None) -> Value:
        """Returns `a @ b + onto`, and may overwrite `onto`."""
        product = torch.mm(a, b.to(a.dtype))
        return product if onto is None else onto + product

    def column_sums(self, x: Value, dtype: torch.dtype) -> Value:
        return x.sum(0, dtype=torch.float32).to(dtype)

    def norm(self, x: Value, weight: Value, bias: Value, eps: float) -> tuple[Value, Value]:
        """Returns the LayerNorm of each row, and the statistics for its backward pass."""
        output, _, statistics = _norm.FORWARD(x, None, weight, bias, 1, eps, True, 0.0, None)
        return output, statistics

    def norm_backward(
        self,
        x: Value,
        statistics: Value,
        weight: Value,
        grad: Value,
        residual_grad: Value,
        dtypes: tuple[DType, DType],
    ) -> tuple[Value, ...]:
        """Returns the gradient of `x` plus `residual_grad`, and those of the weight and bias."""
        arguments = x, 1, grad, residual_grad, weight, statistics, True, *dtypes
        x_grad, weight_grad, bias_grad = _norm.BACKWARD(*arguments)
        return x_grad, dtypes[0] and weight_grad, dtypes[1] and bias_grad

    def gelu(self, x: Value, bias: Value) -> Value:
        return _activation.bias_activation(x, bias, _GELU)

    def gelu_backward(self, x: Value, bias: Value, grad: Value) -> Value:
        """Returns the gradient of `x`, and may overwrite `grad`."""
        return _activation.BACKWARD(x, bias, None, grad, _GELU)[0]

    def attention(self, given: SelfAttention) -> Any:
        """Returns the context, and the softmax's statistics."""
        context, statistics = _self_attention.FORWARD(*given)
        return self.as_rows(context), statistics

    def attention_backward(
        self, given: SelfAttention, context: Value, statistics: Value, grad: Value, of_mask: bool
    ) -> tuple[Value, Value]:
        """Returns the gradient of `packed`, and if `of_mask`, that of the mask."""
        context, grad = context.reshape(given.context_shape), grad.view(given.context_shape)
        grad, mask_grad = _self_attention.BACKWARD(*given, context, statistics, grad, of_mask)
        return self.as_rows(grad), mask_grad if of_mask else None

    def torch_attention(
        self, settings: Settings, batch: int, tokens: int, packed: Value, mask: Value
    ) -> Value:
        return torch_attention.attend(settings.options, batch, tokens, packed, mask)

    def new_keys(self, beside: Value, count: int) -> Value:
        return _dropout.new_keys(count, beside.device)

    def dropout(
        self, x: Value, bias: Value, residual: Value, key: Value, ratio: float, dtype: torch.dtype
    ) -> Value:
        return _dropout.dropout(x, bias, residual, key, ratio).to(dtype)


class Planned:
    """Its methods do what those of `Dispatched` say."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.kept: dict[str, Value] = {}
        self.recorded: Value = None  # It stands for a `torch_attention.Recorded`.

    def keep(self, **values: Value) -> None:
        self.kept |= values

    def recomputed_if(self, is_wanted: bool, function: Callable[[Value], Any], x: Value) -> Any:
        return function(x)  # The layer's own backward pass recomputes whatever was not kept.

    def as_rows(self, x: Value) -> Value:
        batch, tokens, width = x.shape
        return self._plan.dense(x).view(batch * tokens, width)

    def reshaped(self, x: Value, shape: Shape) -> Value:
        self._plan.call(torch.Tensor.resize_, x, shape)  # Autograd would forbid writing to a view.
        return dataclasses.replace(x.view(*shape), is_view=False)

    def converted(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.dtype == dtype else self._plan.dense(x, dtype)

    def linear(self, x: Value, weight: Value, bias: Value = None) -> Value:
        operands = x, self.converted(weight, x.dtype), bias and self.converted(bias, x.dtype)
        return self._plan.computed((x.size(0), weight.size(0)), x.dtype, _linear, *operands)

    def product(self, a: Value, b: Value, onto: Value = None) -> Value:
        b = self.converted(b, a.dtype)
        if onto is not None and onto.dtype == a.dtype:
            self._plan.call(torch.Tensor.addmm_, onto, a, b)
            return onto
        product = self._plan.new((a.size(0), b.size(1)), a.dtype)
        self._plan.call(torch.mm, a, b, out=product)  # Autocast leaves such a call alone.
        if onto is not None:
            self._plan.call(torch.Tensor.add_, onto, product)
        return onto or product

    def column_sums(self, x: Value, dtype: torch.dtype) -> Value:
        rows, width = x.shape
        if not rows * width:
            return self._plan.zeros((width,), dtype)
        return column_sums(self._plan, self._plan.as_rows(x, width), dtype, (width,))

    def norm(self, x: Value, weight: Value, bias: Value, eps: float) -> tuple[Value, Value]:
        output, statistics = self._plan.new_like(x), self._plan.new((x.size(0), 2), torch.float32)
        operands = x, None, weight, bias, output, None, statistics
        _norm.normalize(self._plan, x.size(1), eps, True, *operands)
        return output, statistics

    def norm_backward(
        self,
        x: Value,
        statistics: Value,
        weight: Value,
        grad: Value,
        residual_grad: Value,
        dtypes: tuple[DType, DType],
    ) -> tuple[Value, ...]:
        operands = grad, residual_grad, weight, statistics
        return _norm.norm_backward(self._plan, x, 1, *operands, True, *dtypes)

    def gelu(self, x: Value, bias: Value) -> Value:
        output = self._plan.new_like(x)
        _activation.activate(self._plan, _GELU, x, bias, None, output)
        return output

    def gelu_backward(self, x: Value, bias: Value, grad: Value) -> Value:
        _activation.activate_backward(self._plan, _GELU, x, bias, None, grad, grad, None)
        return grad

    def attention(self, given: SelfAttention) -> Any:
        batch, tokens, width = given.context_shape
        context = self._plan.new((batch * tokens, width), given.packed.dtype)
        return context, _self_attention.attend(self._plan, given, context)

    def attention_backward(
        self, given: SelfAttention, context: Value, statistics: Value, grad: Value, of_mask: bool
    ) -> tuple[Value, Value]:
        packed_grad = self._plan.new((grad.size(0), given.packed.size(2)), grad.dtype)
        operands = context, statistics, grad, of_mask, packed_grad
        return packed_grad, _self_attention.attend_backward(self._plan, given, *operands)

    def torch_attention(
        self, settings: Settings, batch: int, tokens: int, packed: Value, mask: Value
    ) -> Value:
        arguments = settings.options, batch, tokens, packed, mask, settings.is_mask_trained
        self.recorded = self._plan.call(torch_attention.record, *arguments)
        # The context may have any strides, as only torch's products read it.
        shape = packed.size(0), packed.size(1) // 3
        return self._plan.computed(shape, packed.dtype, operator.itemgetter(0), self.recorded)

    def new_keys(self, beside: Value, count: int) -> Value:
        return _dropout.draw_keys(self._plan, count)

    def dropout(
        self, x: Value, bias: Value, residual: Value, key: Value, ratio: float, dtype: torch.dtype
    ) -> Value:
        output = self._plan.new_like(x, dtype)
        _dropout.drop(self._plan, x, bias, residual, key, ratio, output)
        return output


Steps = Dispatched | Planned
