"""Attention on ordinary CPU tensors, computed by torch with all the scores stored in float32."""

import math

import torch
from torch import Tensor

from opkiln.ops._attention.args import AttentionArgs


def _by_head(tensor: Tensor) -> Tensor:
    return tensor.transpose(2, 3).float()


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return left @ right


def _rounded_bias(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds a bias to `dtype` as the kernels do, keeping finite values finite."""
    limit = min(torch.finfo(dtype).max, 2.0**125)
    return torch.where(bias.isfinite(), bias.float().clamp(-limit, limit), bias).to(dtype)


def _weights(args: AttentionArgs) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the softmax of the scores, each row's maximum, and each row's 1 / sum."""
    scores = _matmul(_by_head(args.query), _by_head(args.key).mT) * args.scale
    for bias, dtype in (
        (args.mask_bias, scores.dtype),
        (args.pair_bias, args.query.dtype),
    ):
        if bias is not None:
            scores += _rounded_bias(bias, dtype)
    if (layout := args.layout) is not None:
        rows, columns = (
            torch.arange(size, device=layout.device) // args.block_size
            for size in scores.shape[-2:]
        )
        scores.masked_fill_(~layout[:, rows][:, :, columns], -math.inf)
    row_max = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    row_sum = scores.sub_(row_max).exp_().sum(-1, keepdim=True)
    normalizers = row_sum.reciprocal().masked_fill_(row_sum == 0, 0)
    return scores.mul_(normalizers), row_max, normalizers


def forward(args: AttentionArgs, output: Tensor, statistics: Tensor | None) -> None:
    weights, row_max, normalizers = _weights(args)
    output.copy_(_matmul(weights, _by_head(args.value)).transpose(2, 3))
    if statistics is not None:
        known = torch.cat([row_max / math.log(2), normalizers], dim=-1).mT
        statistics.zero_()[..., : known.size(-1)] = known


def backward(
    args: AttentionArgs,
    output_grad: Tensor,
    query_grad: Tensor,
    key_grad: Tensor,
    value_grad: Tensor,
    mask_grad: Tensor | None,
    pair_grad: Tensor | None,
) -> None:
    weights, _, _ = _weights(args)
    query, key, value, grad = map(_by_head, (*args[:3], output_grad))
    score_grads = _matmul(grad, value.mT)
    score_grads.sub_((score_grads * weights).sum(-1, keepdim=True)).mul_(weights)
    query_grad.transpose(2, 3).copy_(_matmul(score_grads, key) * args.scale)
    key_grad.transpose(2, 3).copy_(_matmul(score_grads.mT, query) * args.scale)
    value_grad.transpose(2, 3).copy_(_matmul(weights.mT, grad))
    for total, shape in (mask_grad, args.mask_shape), (pair_grad, args.pair_shape):
        if total is not None:
            total.copy_(score_grads.sum_to_size(shape).reshape(total.shape))
