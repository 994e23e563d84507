"""A gated activation whose backward pass reads its output, and not `up`.

The linear layer that follows keeps that output anyway, so a fifth of a decoder layer's saved
activations is gone. kernels/activation/activation.cu says how.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln._core import checks, custom_op
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._activation import api, kernels


def _check(plan: Plan, function: str, **tensors: TensorSpec) -> None:
    checks.check_choice("function", function, kernels.FUNCTIONS)
    for name, each in tensors.items():
        checks.check(name, each, [torch.bfloat16])
        checks.check_shape(name, each, tensors["gate"].shape, "like gate")
    if plan.gpu is None:
        raise ValueError("gate must be on a GPU; on the CPU, use swiglu or geglu.")


def _forward(plan: Plan, gate: TensorSpec, up: TensorSpec, function: str) -> TensorSpec:
    _check(plan, function, gate=gate, up=up)
    return kernels.lean_gate(plan, function, gate, up)


def _gradients(
    plan: Plan, gate: TensorSpec, output: TensorSpec, output_grad: TensorSpec, function: str
) -> tuple[TensorSpec, TensorSpec]:
    _check(plan, function, gate=gate, output=output, output_grad=output_grad)
    return kernels.lean_gate_backward(plan, function, gate, output, output_grad)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate, _, ctx.function = inputs
    ctx.save_for_backward(gate, output)


def _backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_BACKWARD(*ctx.saved_tensors, output_grad, ctx.function), None


_FORWARD = custom_op.define(
    "lean_gate(Tensor gate, Tensor up, str function) -> Tensor",
    _forward,
    backward=_backward,
    setup_context=_setup_context,
)
_BACKWARD = custom_op.define(
    "lean_gate_backward(Tensor gate, Tensor output, Tensor output_grad, str function) "
    "-> (Tensor, Tensor)",
    _gradients,
    lambda gate, *_: (checks.new_like(gate), checks.new_like(gate)),
)


def lean_gated(gate: Tensor, up: Tensor, function: str) -> Any:
    """Returns `function(gate) * up`. It is lean in bfloat16 on a GPU."""
    is_lean = gate.dtype == up.dtype == torch.bfloat16 and custom_op.is_on_gpu(gate)
    return (_FORWARD if is_lean else api.gated)(gate, up, function)
