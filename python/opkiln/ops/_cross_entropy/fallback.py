"""Cross-entropy in torch, for tensors that are not on a GPU. See kernels.py."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opkiln.ops._cross_entropy.objective import Objective, check_range


def _capped(logits: Tensor, softcap: float) -> Tensor:
    return softcap * (logits.float() / softcap).tanh() if softcap else logits.float()


def _kept(objective: Objective) -> Tensor:
    target: Tensor = objective.target
    if objective.has_probabilities:
        return target.new_ones(len(target), dtype=torch.bool)
    return target != objective.ignore_index


def score(logits: Tensor, objective: Objective, losses: Tensor, counts: Tensor) -> None:
    target, weight, ignore_index, smoothing, softcap, z_loss = objective
    x, kept = _capped(logits, softcap), _kept(objective)
    weight = None if weight is None else weight.float()
    counts.copy_(kept)
    if objective.has_probabilities:
        target, ignore_index = target.float(), -100
    else:
        check_range(target, ignore_index, x.size(1))
        counts *= 1 if weight is None else weight[target * kept]
    options: Any = {"ignore_index": ignore_index, "reduction": "none", "label_smoothing": smoothing}
    losses.copy_(functional.cross_entropy(x, target, weight, **options))
    if z_loss:
        losses += torch.where(kept, z_loss * x.logsumexp(1).square(), 0)


def upstream_of(grad: Tensor | None, divisor: Tensor | None, factor: float) -> Tensor | float:
    scale = factor if grad is None else factor * grad.float()
    return scale if divisor is None else torch.where(divisor != 0, scale / divisor, 0)


def differentiate(
    logits: Tensor, objective: Objective, upstream: tuple[Tensor, Tensor, float], grad: Tensor
) -> None:
    target, weight, _, smoothing, softcap, z_loss = objective
    x, kept = _capped(logits, softcap), _kept(objective)[:, None]
    if not objective.has_probabilities:
        target = torch.zeros_like(x).scatter_(1, target[:, None] * kept, 1.0)
    shares = target.float() * (1 - smoothing) + smoothing / x.size(1)
    shares *= 1 if weight is None else weight
    total = shares.sum(1, keepdim=True)
    if z_loss:
        total += 2 * z_loss * x.logsumexp(1, keepdim=True)
    # torch's softmax keeps one running sum in each lane, which drifts by 1e-5 over a vocabulary.
    dx = (x - x.amax(1, keepdim=True)).exp_()
    dx.mul_(total / dx.sum(1, keepdim=True)).sub_(shares)
    if softcap:
        dx *= 1 - (x / softcap).square()
    dx.t().mul_(upstream_of(*upstream))
    grad.copy_(dx.masked_fill_(~kept, 0))


def rescale(input: Tensor, upstream: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    torch.mul(input.float(), upstream_of(*upstream), out=output)
