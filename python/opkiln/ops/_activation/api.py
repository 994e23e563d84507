"""Activations with a bias or a gate, as functions that torch can differentiate and compile."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from opkiln._core import checks, custom_op, in_place
from opkiln._core.checks import new_like
from opkiln._core.plan import Plan
from opkiln._core.planning import checked_once, planned
from opkiln._core.tensor_spec import AnyTensor, TensorSpec
from opkiln.ops._activation import kernels
from opkiln.ops._column_sums import FEW_ROWS, column_sums


def _forward(
    plan: Plan, input: TensorSpec, bias: TensorSpec | None, up: TensorSpec | None, function: str
) -> TensorSpec:
    if up is not None:
        plan.rename(gate=input)
    output = plan.new_like(input)
    kernels.activate(plan, function, input, bias, up, output)
    return output


def _fake_gradients(
    input: Tensor, bias: Tensor | None, up: Tensor | None, *_: object
) -> tuple[Tensor, Tensor]:
    """Allocates the gradient of `input`, and that of the bias or of `up`."""
    other = up if bias is None else bias
    return new_like(input), input.new_empty(0) if other is None else new_like(other)


def _gradients(
    plan: Plan,
    input: TensorSpec,
    bias: TensorSpec | None,
    up: TensorSpec | None,
    output_grad: TensorSpec,
    function: str,
) -> tuple[TensorSpec, TensorSpec | None]:
    input_grad, up_grad = plan.new_like(input), up and plan.new_like(up)
    if bias and not up and plan.gpu and 0 < input.numel() <= FEW_ROWS * bias.numel():
        bias_grad = plan.new_like(bias)
        kernels.backward_down(plan, function, input, bias, output_grad, input_grad, bias_grad)
        return input_grad, bias_grad
    kernels.backward(plan, function, input, bias, up, output_grad, input_grad, up_grad)
    if bias is None:
        return input_grad, up_grad or plan.absent(input.dtype)
    if not input.numel():
        return input_grad, plan.zeros(bias.shape, bias.dtype)
    terms = plan.as_rows(input_grad, bias.numel())
    return input_grad, column_sums(plan, terms, bias.dtype, bias.shape)


def _backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    input, bias, up = ctx.saved_tensors
    input_grad, other_grad = BACKWARD(input, bias, up, output_grad, *ctx.options)
    return (
        input_grad,
        None if bias is None else other_grad,
        None if up is None else other_grad,
        None,
    )


_FORWARD: Callable[..., Tensor] = custom_op.define(
    "activation(Tensor input, Tensor? bias, Tensor? up, str function) -> Tensor",
    _forward,
    backward=_backward,
)
BACKWARD = custom_op.define(
    "activation_backward(Tensor input, Tensor? bias, Tensor? up, Tensor output_grad, str function)"
    " -> (Tensor, Tensor)",
    _gradients,
    _fake_gradients,
)


def check_bias(name: str, bias: AnyTensor | None, input: AnyTensor) -> None:
    if bias is not None and input.dim() == 0:
        raise ValueError(f"{name} is added along input's last dimension, and a scalar has none.")
    checks.check_shape(name, bias, input.shape[-1:], "with a value for each channel")


@checked_once
def _check_with_bias(input: AnyTensor, bias: AnyTensor | None, activation: str) -> None:
    checks.check("input", input)
    check_bias("bias", bias, input)
    checks.check_choice("activation", activation, kernels.FUNCTIONS)


@custom_op.planned_whole
def _with_bias(input: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    _check_with_bias(input, bias, activation)
    return _FORWARD(input, bias, None, activation)


def bias_activation(input: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Adds a bias to each channel and applies an activation function.

        output = activation(input + bias)

        identity(x) = x
        relu(x) = max(x, 0)
        silu(x) = x / (1 + exp(-x))
        gelu(x) = x / 2 * (1 + erf(x / sqrt(2)))
        gelu_tanh(x) = x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))

    The sum stays in float32, so the result is rounded only once.

    Args:
        input: `[..., channels]` in float32, float16 or bfloat16. Without a bias, any shape.
        bias: A float tensor `[channels]`, or None. Its dtype may differ from `input`'s.
        activation: `"identity"`, `"relu"`, `"silu"`, `"gelu"` or `"gelu_tanh"`.

    Returns:
        A tensor with the shape and dtype of `input`.

    Raises:
        TypeError: A tensor argument is not a float32, float16 or bfloat16 tensor.
        ValueError: `activation` is none of those names, `bias` is not `[channels]` or is on another
            device, or `input` has no dimensions and `bias` is given.
    """
    return _with_bias(input, bias, activation)


def overwrite(
    plan: Plan, function: str, activation: TensorSpec, bias: TensorSpec | None
) -> TensorSpec:
    """Overwrites `activation` with `function(activation + bias)`, outside autograd."""
    checks.check("activation", activation)
    check_bias("bias", bias, activation)
    with in_place.writing(plan, (activation, bias), activation=activation) as (written,):
        if function != "identity" or bias is not None:  # FastGen asks this of every plain product.
            kernels.activate(plan, function, written, bias, None, written)
    return activation


activate_in_place = planned(overwrite)


@checked_once
def _check_gated(gate: AnyTensor, up: AnyTensor) -> bool:
    """Returns whether the dtypes differ."""
    checks.check("gate", gate)
    checks.check("up", up)
    checks.check_shape("up", up, gate.shape, "like gate")
    return gate.dtype != up.dtype


@custom_op.planned_whole
def gated(gate: Tensor, up: Tensor, function: str) -> Tensor:
    """Returns `function(gate) * up`, for any name in `kernels.FUNCTIONS`."""
    if _check_gated(gate, up):
        gate, up = gate.float(), up.float()
    return _FORWARD(gate, None, up, function)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Applies SwiGLU, the gated activation of Llama's feed-forward block.

        output = silu(gate) * up = gate / (1 + exp(-gate)) * up

    Args:
        gate: A tensor of any shape in float32, float16 or bfloat16.
        up: A float tensor with the shape of `gate`. The two may be the halves of one tensor, from
            `chunk(2, dim=-1)`.

    Returns:
        A tensor with the shape of `gate`. It has the dtype that `gate` and `up` share, or float32
        if those differ.

    Raises:
        TypeError: A tensor argument is not a float32, float16 or bfloat16 tensor.
        ValueError: `up` has another shape or device than `gate`.
    """
    return gated(gate, up, "silu")


def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """Applies GeGLU, the gated activation that uses GELU.

        output = gelu(gate) * up

        gelu(x) = x / 2 * (1 + erf(x / sqrt(2)))                              if "none"
        gelu(x) = x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))     if "tanh"

    Args:
        gate: A tensor of any shape in float32, float16 or bfloat16.
        up: A float tensor with the shape of `gate`. The two may be the halves of one tensor, from
            `chunk(2, dim=-1)`.
        approximate: `"none"` or `"tanh"`, as for `torch.nn.functional.gelu`.

    Returns:
        A tensor with the shape of `gate`. It has the dtype that `gate` and `up` share, or float32
        if those differ.

    Raises:
        TypeError: A tensor argument is not a float32, float16 or bfloat16 tensor.
        ValueError: `up` has another shape or device than `gate`, or `approximate` is neither of the
            two.
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}.')
    return gated(gate, up, "gelu" if approximate == "none" else "gelu_tanh")
