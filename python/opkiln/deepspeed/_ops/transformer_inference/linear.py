"""The functions of `transformer_inference` that are built around GEMMs, which torch computes."""

import sys

import torch
from torch import Tensor
from torch.nn import functional

from opkiln._core import checks
from opkiln.deepspeed._ops.transformer_inference import attention, elementwise

# DeepSpeed releases that have this module add the attention's output to the residual themselves.
_ADDS_RESIDUAL_ITSELF = "deepspeed.ops.transformer.inference.op_binding.vector_add"


def dequantize(weight: Tensor, qscale: Tensor, groups: int, *, dtype: torch.dtype) -> Tensor:
    """Decodes int8 weights. The rows form `groups` equal runs, with one scale for each run."""
    checks.check("weight", weight, (torch.int8,))
    if groups < 1 or weight.dim() != 2 or len(weight) % groups or qscale.numel() < groups:
        raise ValueError(
            f"groups must divide the rows of weight {tuple(weight.shape)}, and be at most the "
            f"{qscale.numel()} scales, not {groups}."
        )
    scales = qscale.flatten()[:groups, None].float()
    return (weight.reshape(groups, -1) * scales).to(dtype).view(weight.shape)


def product(
    input: Tensor, weight: Tensor, is_transposed: bool, bias: Tensor | None = None
) -> Tensor:
    """Applies a linear layer. `weight` is [inputs, outputs], or [outputs, inputs] if transposed."""
    return functional.linear(input, weight if is_transposed else weight.t(), bias)


def _projected(
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    is_int8: bool,
    is_transposed: bool,
    bias: Tensor | None = None,
) -> Tensor:
    if is_int8:
        weight = dequantize(weight, scale, len(scale), dtype=input.dtype)
    return product(input, weight, is_transposed or is_int8, bias)


def vector_matmul(
    input: Tensor,
    weight: Tensor,
    async_op: bool,
    q_scale: Tensor,
    q_int8: bool,
    transposed_mode: bool,
) -> Tensor:
    return _projected(input, weight, q_scale, q_int8, transposed_mode)


def linear_layer(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    add_bias: bool,
    do_flash_attn: bool,
    num_heads: int,
    transposed_mode: bool,
    rope_theta: float,
) -> Tensor:
    """Applies a linear layer. With `do_flash_attn`, returns [3, batch, heads, tokens, padded head
    size].
    """
    output = product(input, weight, transposed_mode, bias if add_bias else None)
    if not do_flash_attn:
        return output
    heads = output.unflatten(-1, (3, num_heads, -1)).permute(2, 0, 3, 1, 4)
    return heads.contiguous() if heads.size(-1) % 64 == 0 else attention.padded(heads)


def einsum_sec_sm_ecm(Q: Tensor, W: Tensor) -> Tensor:
    return torch.einsum("sec,sm->ecm", Q, W)


def qkv_gemm(
    input: Tensor,
    weight: Tensor,
    q_scale: Tensor,
    bias: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float,
    add_bias: bool,
    q_int8: bool,
    transposed_mode: bool,
) -> tuple[Tensor, Tensor]:
    """Applies LayerNorm and the QKV projection. Returns the result and the normalized input."""
    normed = elementwise.layer_norm(input, gamma, beta, epsilon)
    used_bias = bias if add_bias else None
    return _projected(normed, weight, q_scale, q_int8, transposed_mode, used_bias), normed


def rms_qkv_gemm(
    input: Tensor,
    weight: Tensor,
    q_scale: Tensor,
    gamma: Tensor,
    epsilon: float,
    q_int8: bool,
    transposed_mode: bool,
) -> tuple[Tensor, Tensor]:
    normed = elementwise.rms_norm(input, gamma, epsilon)
    return _projected(normed, weight, q_scale, q_int8, transposed_mode), normed


def _mlp(
    input: Tensor,
    first: tuple[Tensor, Tensor],
    bias: Tensor | None,
    activation_type: int,
    second: tuple[Tensor, Tensor],
    is_int8: bool,
    is_transposed: bool,
) -> Tensor:
    """Applies two linear layers around an activation. `first` and `second` are (weight, scales)."""
    activation, form = elementwise.activation_of(activation_type), (is_int8, is_transposed)
    inner = elementwise.activated(_projected(input, *first, *form), bias, *activation)
    return _projected(inner, *second, *form)


def fused_gemm_gelu(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor,
    weight_out: Tensor,
    weight_out_scale: Tensor,
    q_int8: bool,
    transposed_mode: bool,
) -> Tensor:
    first, second = (weight, weight_scale), (weight_out, weight_out_scale)
    return _mlp(input, first, bias, 1, second, q_int8, transposed_mode)


def mlp_gemm(
    input: Tensor,
    residual: Tensor,
    input_bias: Tensor | None,
    weight_interm: Tensor,
    weight_out: Tensor,
    bias: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float,
    pre_layer_norm: bool,
    mlp_after_attn: bool,
    q_scale: Tensor,
    q_scale1: Tensor,
    q_int8: bool,
    activation_type: int,
    transposed_mode: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the MLP's output without its last bias, and the MLP's normalized input."""
    if mlp_after_attn:
        normed = elementwise._layer_norm_residual(input, input_bias, residual, gamma, beta, epsilon)
    else:
        normed = elementwise.layer_norm(residual, gamma, beta, epsilon)
    first, second = (weight_interm, q_scale), (weight_out, q_scale1)
    return _mlp(normed, first, bias, activation_type, second, q_int8, transposed_mode), normed


def rms_mlp_gemm(
    input: Tensor,
    residual: Tensor,
    weight_interm: Tensor,
    weight_out: Tensor,
    gamma: Tensor,
    epsilon: float,
    q_scale: Tensor,
    q_scale1: Tensor,
    q_int8: bool,
    activation_type: int,
    transposed_mode: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the output and `input + residual`, which older releases expect in `residual`."""
    normed, total = elementwise.pre_rms_norm(input, residual, gamma, epsilon)
    first, second = (weight_interm, q_scale), (weight_out, q_scale1)
    output = _mlp(normed, first, None, activation_type, second, q_int8, transposed_mode)
    return output, total if _ADDS_RESIDUAL_ITSELF in sys.modules else residual.copy_(total)
