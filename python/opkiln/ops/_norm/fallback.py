"""RMSNorm and LayerNorm in torch, for tensors that are not on a GPU. See kernels.py."""

import torch
from torch import Tensor


def _weighted(rows: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    """The weight has one row, or one for each head."""
    if weight is None:
        return rows
    return (rows.reshape(-1, weight.numel()) * (weight.flatten().float() + offset)).view(rows.shape)


def normalize(
    width: int,
    eps: float,
    is_centered: bool,
    weight_offset: float,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    output: Tensor,
    sum: Tensor | None,
    statistics: Tensor | None,
) -> None:
    total = input if residual is None else (input + residual).to(input.dtype)
    x = total.reshape(-1, width).float()
    mean = x.new_zeros(len(x), 1)
    for _ in range(2 if is_centered else 0):  # The second round takes out the first one's rounding.
        mean += (x - mean).mean(1, keepdim=True)
    x = x - mean
    scale = (x.square().mean(1, keepdim=True) + eps).rsqrt()
    x = _weighted(x.mul_(scale), weight, weight_offset)
    if bias is not None:
        x += bias.reshape(width)
    if sum is not None:
        sum.copy_(total)
    if statistics is not None:
        torch.cat([mean, scale], 1, out=statistics)
    output.view(-1, width).copy_(x)


def backward(
    is_centered: bool,
    weight_offset: float,
    input: Tensor,
    output_grad: Tensor,
    sum_grad: Tensor | None,
    weight: Tensor | None,
    statistics: Tensor,
    input_grad: Tensor,
    weight_terms: Tensor | None,
    bias_terms: Tensor | None,
) -> None:
    rows = len(statistics)
    mean, scale = statistics.split(1, dim=1)
    normalized = (input.reshape(rows, -1) - mean) * scale
    grad = output_grad.reshape(rows, -1).float()
    weighted = _weighted(grad, weight, weight_offset)
    dx = weighted - normalized * (weighted * normalized).mean(1, keepdim=True)
    if is_centered:
        dx -= weighted.mean(1, keepdim=True)
    dx *= scale
    if sum_grad is not None:
        dx += sum_grad.reshape(rows, -1)
    input_grad.copy_(dx.reshape(input.shape))
    if weight_terms is not None:
        torch.mul(grad, normalized, out=weight_terms)
    if bias_terms is not None:
        bias_terms.copy_(grad)
