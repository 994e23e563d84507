"""The order of the work in one transformer layer, without gradients.

The work itself is done by one of the two classes in operations.py, so a `Value` is a tensor for one
and a description of a tensor for the other.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

Value = Any
Sublayer = Callable[[Value], Value]

# These are made anew for every token and layer, and a plain tuple is the quickest to make.
Norm = tuple[Value, Value]  # The weight and the bias. Either may be None.
# The weight, the bias or None, and whether the weight is [inputs, outputs], unlike nn.Linear's.
Linear = tuple[Value, Value, bool]


class Weights(NamedTuple):
    """The outputs of the linear layers in one list are laid side by side."""

    first_norm: Norm
    qkv: list[Linear]
    attention_output: Linear
    second_norm: Norm
    mlp_input: list[Linear]
    mlp_output: Linear
    interleaved_heads: int = 0  # As in fusing.Source.

    def parts(self) -> tuple[Any, ...]:
        """Returns every Norm and Linear."""
        first_norm, qkv, attention_output, second_norm, mlp_input, mlp_output, _ = self
        return first_norm, *qkv, attention_output, second_norm, *mlp_input, mlp_output


class Options(NamedTuple):
    is_pre_norm: bool
    is_parallel: bool  # The attention and the MLP both read the layer's input.
    is_centered: bool  # The norms are LayerNorm, and not RMSNorm.
    eps: float
    activation: str | Callable[[Any], Any]  # A kernel's name, or else the model's own function.
    is_gated: bool


class Operations(Protocol):
    def norm(self, norm: Norm, input: Value) -> Value: ...

    def add_norm(self, norm: Norm, input: Value, residual: Value) -> tuple[Value, Value]:
        """Returns the norm of `input + residual`, and that sum. It may overwrite `input`."""

    def linear(self, linear: Linear, input: Value) -> Value: ...

    def last_linear(self, linear: Linear, input: Value) -> Value:
        """Ends a sublayer, where the ranks that split it add up their results."""

    def pack(self, pieces: Sequence[Value], interleaved_heads: int) -> Value:
        """Lays the outputs of the QKV projections side by side, with all the queries first."""

    def activate(self, function: str, input: Value, bias: Value) -> Value:
        """Returns `function(input + bias)`, and may overwrite `input`."""

    def gate(self, function: str, gate: Value, up: Value) -> Value: ...

    def add(self, first: Value, second: Value) -> Value:
        """It may overwrite `second`, unless that is the layer's input."""


class Block:
    def __init__(self, options: Options, weights: Weights, operations: Operations) -> None:
        self._options, self._weights, self._do = options, weights, operations

    def start(self, x: Value) -> Value:
        """Returns the input of the attention sublayer."""
        return self._do.norm(self._weights.first_norm, x) if self._options.is_pre_norm else x

    def qkv(self, normed: Value) -> Value:
        pieces = [self._do.linear(each, normed) for each in self._weights.qkv]
        heads = self._weights.interleaved_heads
        return self._do.pack(pieces, heads) if heads or len(pieces) > 1 else pieces[0]

    def attention_output(self, context: Value) -> Value:
        return self._do.last_linear(self._weights.attention_output, context)

    def mlp(self, normed: Value) -> Value:
        return self._do.last_linear(self._weights.mlp_output, self._activated(normed))

    def _activated(self, normed: Value) -> Value:
        do, function, linears = self._do, self._options.activation, self._weights.mlp_input
        if self._options.is_gated:
            halves = [do.linear(each, normed) for each in linears]
            if len(halves) == 1:
                width = halves[0].size(-1) // 2
                halves = [halves[0].narrow(-1, start, width) for start in (0, width)]
            up, gate = halves
            return do.gate(function, gate, up) if isinstance(function, str) else function(gate) * up
        if not isinstance(function, str):
            return function(do.linear(linears[0], normed))
        weight, bias, has_inputs_first = linears[0]
        return do.activate(function, do.linear((weight, None, has_inputs_first), normed), bias)

    def finish(self, x: Value, normed: Value, attended: Value, mlp: Sublayer) -> Value:
        """Takes the layer's input, and the input and the output of its attention sublayer."""
        do, first_norm, second_norm = self._do, self._weights.first_norm, self._weights.second_norm
        if not self._options.is_pre_norm:
            x, _ = do.add_norm(first_norm, attended, x)
            return do.add_norm(second_norm, mlp(x), x)[0]
        if not self._options.is_parallel:
            normed, x = do.add_norm(second_norm, attended, x)
            return do.add(mlp(normed), x)
        if second_norm[0] is not None:  # GPT-J has one norm for both branches.
            normed = do.norm(second_norm, x)
        return do.add(do.add(mlp(normed), attended), x)
