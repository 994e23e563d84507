"""Attention on the public functions' own tensors, in one node of autograd.

The ops take every tensor with five dimensions. To view the caller's so would cost a torch call and
a node for each view, and autograd would round the biases' gradients with a kernel for each. An
eager call therefore leaves both to its plan. The compiler and torch's modes get views and the ops.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkiln._core import routing
from opkiln._core.autograd_node import Node
from opkiln._core.plan import Caller, Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import Shape, TensorSpec, contiguous_strides
from opkiln.ops._attention import kernels, op
from opkiln.ops._attention.args import AttentionArgs, check, check_saved
from opkiln.ops._attention.passes import Grads


def _with_dims(tensor: Any, dims: int) -> Any:
    while tensor is not None and tensor.dim() < dims:
        tensor = tensor.unsqueeze(0)
    return tensor


class _Axes(NamedTuple):
    """Views the caller's tensors, or their specs, with the ops' axes, and back again."""

    # Block-sparse attention has one axis for the ops' batches and sequences, and this is the one
    # that it leaves unused. It is None for the Evoformer, whose axes are the ops'.
    unused: int | None

    @staticmethod
    def of(given: AttentionArgs) -> "_Axes":
        if given.layout is None:
            return _Axes(None)
        # The ops' sequences share a pair bias, and their batches each have one.
        pairs = given.pair_bias
        return _Axes(0 if pairs is None or pairs.dim() < 4 or pairs.shape[0] == 1 else 1)

    def heads(self, tensor: Any) -> Any:
        return tensor if self.unused is None else tensor.transpose(1, 2).unsqueeze(self.unused)

    def bias(self, tensor: Any, axis: int | None) -> Any:
        if tensor is None or axis is None or self.unused is None:
            return _with_dims(tensor, 5)
        return _with_dims(tensor, 4).unsqueeze(axis)

    def args(self, given: AttentionArgs) -> AttentionArgs:
        return AttentionArgs(
            self.heads(given.query),
            self.heads(given.key),
            self.heads(given.value),
            self.bias(given.mask_bias, self.unused),
            self.bias(given.pair_bias, 1),
            _with_dims(given.layout, 3),
            given.block_size,
            given.scale,
        )

    def callers_heads(self, tensor: Tensor) -> Tensor:
        return tensor if self.unused is None else tensor.squeeze(self.unused).transpose(1, 2)

    def callers_bias_shape(self, shape: Shape) -> Shape:
        return shape if self.unused is None else (shape[0] * shape[1], *shape[2:])

    def new_heads(self, plan: Plan, like: TensorSpec) -> TensorSpec:
        """Allocates a tensor of the caller's, whose view with the ops' axes is contiguous."""
        if self.unused is None:
            return plan.new_like(like)
        batch, row, head, element = contiguous_strides(like.transpose(1, 2).shape)
        return plan.new_strided(like.shape, (batch, head, row, element), like.dtype)

    def new_bias_grad(self, plan: Plan, bias: TensorSpec, whole: Shape) -> TensorSpec:
        """If the bias is broadcast, autograd has more to sum, so the gradient stays float32."""
        if bias.numel() == math.prod(whole):
            return plan.new_like(bias)
        return plan.new(self.callers_bias_shape(whole), torch.float32)


def _forward(plan: Plan, *arguments: Any) -> TensorSpec:
    axes = _Axes.of(given := AttentionArgs(*arguments))
    plan.rename(**given.tensors)
    check(args := axes.args(given))
    output = axes.new_heads(plan, given.query)
    statistics = plan.new(args.statistics_shape, torch.float32) if plan.needs_backward else None
    kernels.forward(plan, args, axes.heads(output), statistics)
    if plan.needs_node:
        _NODE.record(plan, given, [output], (*given[:6], output, statistics), given[6:])
    return output


def _traced_forward(*arguments: Any) -> Tensor:
    axes = _Axes.of(given := AttentionArgs(*arguments))
    return axes.callers_heads(op.FORWARD(*axes.args(given))[0])


def _backward(
    plan: Plan, kept: Any, options: Any, needs: tuple[bool, ...], output_grad: TensorSpec
) -> tuple[TensorSpec | None, ...]:
    (*tensors, output, statistics), (wants_mask, wants_pair) = kept, needs[3:5]
    axes = _Axes.of(given := AttentionArgs(*tensors, *options))
    plan.rename(**given.tensors, output=output, statistics=statistics, output_grad=output_grad)
    check(args := axes.args(given))
    check_saved(args, *(saved := (axes.heads(output), statistics, axes.heads(output_grad))))
    grads = [axes.new_heads(plan, each) for each in given[:3]]
    mask = axes.new_bias_grad(plan, given.mask_bias, args.mask_shape) if wants_mask else None
    pair = axes.new_bias_grad(plan, given.pair_bias, args.pair_shape) if wants_pair else None
    query, key, value = map(axes.heads, grads)
    kernels.backward(plan, args, *saved, Grads(query, key, value, mask, pair))
    return *grads, mask, pair, None, None, None


def _traced_backward(
    kept: Any, options: Any, needs: tuple[bool, ...], output_grad: Tensor
) -> tuple[Tensor | None, ...]:
    (*tensors, output, statistics), wanted = kept, needs[3:5]
    axes = _Axes.of(given := AttentionArgs(*tensors, *options))
    saved = axes.heads(output), statistics, axes.heads(output_grad)
    grads = op.BACKWARD(*axes.args(given), *saved, *wanted)
    # torch 2.4's compiled autograd neither sums a broadcast gradient nor expects other strides.
    heads = [axes.callers_heads(each).contiguous() for each in grads[:3]]
    biases = [
        grad.view(axes.callers_bias_shape(grad.shape)).sum_to_size(bias.shape) if wants else None
        for grad, bias, wants in zip(grads[3:], given[3:5], wanted, strict=True)
    ]
    return *heads, *biases, None, None, None


_NODE = Node("attention", _backward, _traced_backward)
_route = routing.router(planned(_forward), planned(_forward, Caller.AUTOGRAD), _traced_forward)


def attend(*arguments: Any) -> Tensor:
    """Takes the fields of `AttentionArgs`, with the axes of `evoformer_attention`, or, given a
    layout, with those of `block_sparse_attention`.
    """
    return _traced_forward(*arguments) if is_dynamo_compiling() else _route(*arguments)
