"""The two ways to do the work of a `Block`: as the steps of one plan, or op by op.

They round at the same points, because a layer may change from one to the other between two tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln import ops
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops.transformer_inference.injection import fusing
from opkiln.deepspeed._ops.transformer_inference.injection.block import Linear, Norm, Options
from opkiln.ops import _activation, _norm

# This is `functional.linear`, which ZeRO-3 replaces with a function that is slow to call.
_linear = torch._C._nn.linear


def _packed(pieces: Sequence[Tensor], interleaved_heads: int) -> Tensor:
    packed = torch.cat(list(pieces), -1) if len(pieces) > 1 else pieces[0]
    return fusing.regrouped(packed, interleaved_heads, 3) if interleaved_heads else packed


class OpByOp:
    """Calls the public ops, which the compiler, autocast and torch's modes can see.

    The weights are split among `ranks`, which are those of `group`.
    """

    def __init__(self, options: Options, ranks: int, group: Any) -> None:
        self._options, self._ranks, self._group = options, ranks, group

    def norm(self, norm: Norm, input: Tensor) -> Tensor:
        if self._options.is_centered:
            return ops.layer_norm(input, input.shape[-1:], *norm, self._options.eps)
        return ops.rms_norm(input, input.shape[-1:], norm[0], self._options.eps)

    def add_norm(self, norm: Norm, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if self._options.is_centered:
            return ops.add_layer_norm(input, residual, input.shape[-1:], *norm, self._options.eps)
        return ops.add_rms_norm(input, residual, input.shape[-1:], norm[0], self._options.eps)

    def linear(self, linear: Linear, input: Tensor) -> Tensor:
        weight, bias, has_inputs_first = linear
        return _linear(input, weight.t() if has_inputs_first else weight, bias)

    def last_linear(self, linear: Linear, input: Tensor) -> Tensor:
        """The ranks split the inputs of this layer, and each holds the whole bias."""
        if self._ranks == 1:
            return self.linear(linear, input)
        from deepspeed import comm

        weight, bias, has_inputs_first = linear
        output = self.linear((weight, None, has_inputs_first), input)
        comm.all_reduce(output, group=self._group)
        return output if bias is None else output.add_(bias)

    def pack(self, pieces: Sequence[Tensor], interleaved_heads: int) -> Tensor:
        return _packed(pieces, interleaved_heads)

    def activate(self, function: str, input: Tensor, bias: Tensor | None) -> Tensor:
        return ops.bias_activation(input, bias, function)

    def gate(self, function: str, gate: Tensor, up: Tensor) -> Tensor:
        return _activation.gated(gate, up, function)

    def add(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


class Planned:
    """Adds steps to a plan, for a layer whose input is `x`.

    Each view that torch must make costs about as much as an allocation. So whatever a GEMM reads is
    allocated as a matrix, and whatever the layer may return has the shape of `x`.
    """

    def __init__(self, plan: Plan, options: Options, x: TensorSpec) -> None:
        self._plan, self._options, self._x = plan, options, x
        self._rows = x.size(0) * x.size(1)

    def _normalize(
        self,
        norm: Norm,
        input: TensorSpec,
        residual: TensorSpec | None,
        output: TensorSpec,
        sum: TensorSpec | None,
    ) -> None:
        options, width = self._options, self._x.size(2)
        weight, bias = norm if options.is_centered else (norm[0], None)
        tensors = input, residual, weight, bias, output, sum
        _norm.normalize(self._plan, width, options.eps, options.is_centered, *tensors)

    def norm(self, norm: Norm, input: TensorSpec) -> TensorSpec:
        output = self._plan.new((self._rows, input.size(2)), input.dtype)
        self._normalize(norm, input, None, output, None)
        return output

    def add_norm(
        self, norm: Norm, input: TensorSpec, residual: TensorSpec
    ) -> tuple[TensorSpec, TensorSpec | None]:
        new = self._plan.new_like(self._x)
        output, sum = (input, new) if self._options.is_pre_norm else (new, None)
        self._normalize(norm, input.view(*new.shape), residual, output, sum)
        return output, sum

    def linear(self, linear: Linear, input: TensorSpec) -> TensorSpec:
        plan, (weight, bias, has_inputs_first) = self._plan, linear
        matrix = input if input.dim() == 2 else plan.as_rows(input, input.size(2))
        shape = self._rows, weight.size(has_inputs_first)
        if not has_inputs_first:
            return plan.computed(shape, input.dtype, _linear, matrix, weight, bias)
        if bias is None:
            return plan.computed(shape, input.dtype, torch.mm, matrix, weight)
        return plan.computed(shape, input.dtype, torch.addmm, bias, matrix, weight)

    last_linear = linear

    def pack(self, pieces: Sequence[TensorSpec], interleaved_heads: int) -> TensorSpec:
        shape = self._rows, sum(each.size(1) for each in pieces)
        return self._plan.computed(shape, self._x.dtype, _packed, pieces, interleaved_heads)

    def activate(self, function: str, input: TensorSpec, bias: TensorSpec | None) -> TensorSpec:
        _activation.activate(self._plan, function, input, bias, None, input)
        return input

    def gate(self, function: str, gate: TensorSpec, up: TensorSpec) -> TensorSpec:
        output = self._plan.new_like(gate)
        _activation.activate(self._plan, function, gate, None, up, output)
        return output

    def add(self, first: TensorSpec, second: TensorSpec) -> TensorSpec:
        x = self._x
        output = self._plan.new_like(x) if second is x else second
        term = second if second is x else second.view(*x.shape)
        _activation.biased_sum(
            self._plan, first.view(*x.shape), None, term, None, output.view(*x.shape)
        )
        return output
