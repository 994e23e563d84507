"""A gated activation whose backward pass reads its output, and not `up`.

The linear layer that follows keeps that output anyway, so a fifth of a decoder layer's saved
activations is gone. kernels/activation/activation.cu says how.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln._core import custom_op, planning, routing
from opkiln._core.autograd_node import Node
from opkiln._core.plan import Caller, Plan
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._activation import api, kernels


def _gradients(plan: Plan, saved: Any, function: str, _: object, output_grad: TensorSpec) -> Any:
    gate, output = saved
    return kernels.lean_gate_backward(plan, function, gate, output, output_grad)


_planned_gradients = planning.planned(_gradients)


def _outside_a_plan(saved: Any, function: str, _: object, output_grad: Tensor) -> Any:
    if torch.is_grad_enabled():
        custom_op.refuse_gradient(None)
    return _planned_gradients(saved, function, None, output_grad)


_NODE = Node("lean_gate", _gradients, _outside_a_plan)


def _recorded(plan: Plan, gate: TensorSpec, up: TensorSpec, function: str) -> TensorSpec:
    if plan.gpu is None or not gate.dtype == up.dtype == torch.bfloat16 or gate.shape != up.shape:
        raise TypeError("The call is left to `gated`.")
    output = kernels.lean_gate(plan, function, gate, up)
    _NODE.record(plan, (gate, up), (output,), (gate, output), function)
    return output


_route = routing.router(
    api.gated, planning.planned(_recorded, Caller.AUTOGRAD, api.gated), api.gated
)


def lean_gated(gate: Tensor, up: Tensor, function: str) -> Any:
    """Returns `function(gate) * up`. It is lean for an eager call in bfloat16 on a GPU."""
    return (api.gated if torch.compiler.is_dynamo_compiling() else _route)(gate, up, function)
