"""The norms, activations and residual sums of `transformer_inference`.

A function works in place wherever DeepSpeed's own does.
"""

import torch
from torch import Tensor

from opkiln import ops
from opkiln._core import checks
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops import _activation

# The keys are the values of DeepSpeed's ActivationFuncType. Each gives the activation's name, and
# whether it is gated.
_ACTIVATIONS = {1: ("gelu_tanh", False), 2: ("relu", False), 3: ("gelu", True), 4: ("silu", True)}


def activation_of(code: int) -> tuple[str, bool]:
    if code not in _ACTIVATIONS:
        raise ValueError(f"activation_type must be one of {list(_ACTIVATIONS)}, not {code}.")
    return _ACTIVATIONS[code]


def activated(input: Tensor, bias: Tensor | None, function: str, is_gated: bool) -> Tensor:
    """Adds the bias and applies the activation. If gated, the second half of the channels gates the
    first.
    """
    if not is_gated:
        return ops.bias_activation(input, bias, function)
    if input.size(-1) % 2:
        raise ValueError(f"input must have an even number of channels, not {input.size(-1)}.")
    if bias is not None:
        input = ops.bias_activation(input, bias, "identity")
    up, gate = input.chunk(2, -1)
    return _activation.gated(gate, up, function)


def gated_activation(activation: Tensor, bias: Tensor | None, activation_type: int) -> Tensor:
    function, is_gated = activation_of(activation_type)
    if not is_gated:
        raise ValueError(f"activation_type must be a gated one, 3 or 4, not {activation_type}.")
    return activated(activation, bias, function, is_gated)


def bias_add(input: Tensor, bias: Tensor) -> Tensor:
    return _activation.activate_in_place("identity", input, bias)


def bias_gelu(input: Tensor, bias: Tensor) -> Tensor:
    return _activation.activate_in_place("gelu_tanh", input, bias)


def bias_relu(input: Tensor, bias: Tensor) -> Tensor:
    return _activation.activate_in_place("relu", input, bias)


@planned
def _float32_sum(
    plan: Plan,
    input: TensorSpec,
    bias: TensorSpec | None,
    residual: TensorSpec,
    other_bias: TensorSpec | None = None,
) -> TensorSpec:
    """Returns the sum of the arguments in float32, so that the caller rounds only once."""
    checks.check("input", input)
    checks.check_shape("residual", residual, input.shape, "like input")
    _activation.check_bias("bias", bias, input)
    _activation.check_bias("bias", other_bias, input)
    total = plan.new_like(input, torch.float32)
    _activation.biased_sum(plan, input, bias, residual, other_bias, total)
    return total


def _store(total: Tensor, into: Tensor) -> Tensor:
    # On the CPU, torch's copy from float32 to float16 overlooks a lazy negation.
    return into.copy_(total.to(into.dtype) if into.is_neg() else total)


def bias_residual(input: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    """Adds `residual` and `bias` to `input` in place. A bias of one element means no bias."""
    return _store(_float32_sum(input, bias if bias.numel() > 1 else None, residual), input)


def residual_add_bias(
    hidden_state: Tensor,
    residual: Tensor,
    attention_output: Tensor,
    attention_bias: Tensor,
    final_bias: Tensor,
    mp_size: int,
    mlp_after_attn: bool,
    add_bias: bool,
    preln: bool,
) -> Tensor:
    """Adds the layer's outputs and biases to `residual`, in place.

    An all-reduce follows, so the terms that every rank holds in full are divided by `mp_size`.
    """
    if mlp_after_attn and not preln:
        return _store(_float32_sum(hidden_state, final_bias, residual), residual)
    if mlp_after_attn:
        checks.check_shape("hidden_state", hidden_state, residual.shape, "like residual")
        own = hidden_state
        common = _float32_sum(attention_output, attention_bias, residual, final_bias)
    else:
        checks.check_shape("residual", residual, hidden_state.shape, "like hidden_state")
        own = _float32_sum(hidden_state, None, attention_output)
        common = residual.float() + final_bias
        if add_bias:
            common += attention_bias
    return torch.add(own, common, alpha=1 / mp_size, out=residual)


def _vector_add(a: Tensor, b: Tensor, gamma: float) -> Tensor:
    """Writes `gamma * a + b` to `a`."""
    checks.check_shape("b", b, a.shape, "like a")
    return torch.add(b, a, alpha=gamma, out=a)


def moe_res_matmul(moe_res: Tensor, coef: Tensor, output: Tensor) -> Tensor:
    """Mixes `moe_res` into `output`. `coef` holds two weights for each token or each channel."""
    checks.check_shape("moe_res", moe_res, output.shape, "like output")
    if coef.shape == (*output.shape[:-1], 2):
        first, second = coef.chunk(2, -1)
    elif coef.numel() == 2 * output.size(-1):
        first, second = coef.reshape(2, -1)
    else:
        raise ValueError(
            f"coef must have two numbers for each token or channel of {tuple(output.shape)}, not "
            f"{tuple(coef.shape)}."
        )
    return torch.addcmul(output.float() * second, moe_res, first, out=output)


def layer_norm(input: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    return ops.layer_norm(input, input.shape[-1:], gamma, beta, epsilon)


def layer_norm_residual_store_pre_ln_res(
    input: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    """Returns the LayerNorm of `input + bias + residual`, and that sum."""
    total = _float32_sum(input, bias, residual)
    return layer_norm(total, gamma, beta, epsilon).to(input.dtype), total.to(input.dtype)


def _layer_norm_residual(
    input: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float,
) -> Tensor:
    return layer_norm(_float32_sum(input, bias, residual), gamma, beta, epsilon).to(input.dtype)


def rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    return ops.rms_norm(input, input.shape[-1:], gamma, epsilon)


def pre_rms_norm(
    input: Tensor, residual: Tensor, gamma: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    return ops.add_rms_norm(input, residual, input.shape[-1:], gamma, epsilon)
