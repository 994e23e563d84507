"""What kernels.py does, with torch, for tensors that are not on a GPU."""

import torch
from torch import Tensor


def route(
    logits: Tensor,
    token_count: Tensor,
    counts: Tensor,
    scores: Tensor,
    assignments: Tensor,
    offsets: Tensor,
) -> None:
    real = max(int(token_count[0]), 0)
    logits = logits[:real].float()
    # torch.topk does not say which of equal logits it takes.
    best = logits.argsort(dim=1, descending=True, stable=True)[:, : scores.size(1)]
    experts, order = best.flatten().sort(stable=True)
    ranks = torch.arange(len(experts)) - torch.searchsorted(experts, experts)
    scores[:real], assignments[:real] = logits.softmax(1).gather(1, best), best
    offsets.view(-1)[order] = (counts[experts] + ranks).int()
    scores[real:], assignments[real:], offsets[real:] = 0, -1, -1
    counts += experts.bincount(minlength=len(counts))


def scatter(
    tokens: Tensor,
    counts: Tensor,
    assignments: Tensor,
    offsets: Tensor,
    by_expert: Tensor,
    ends: Tensor,
    slots: Tensor,
) -> None:
    torch.cumsum(counts, 0, out=ends)
    experts = assignments.clamp(0, len(counts) - 1)
    wanted = (ends - counts)[experts] + offsets
    is_placed = (experts == assignments) & (offsets >= 0) & (offsets < counts[experts])
    is_placed &= (wanted >= 0) & (wanted < len(by_expert))
    slots.copy_(wanted.where(is_placed, -1))
    by_expert[wanted[is_placed]] = tokens[is_placed.nonzero()[:, 0]]


def gather(
    by_expert: Tensor,
    scores: Tensor,
    slots: Tensor,
    normalizes: bool,
    tokens: Tensor,
    counts: Tensor,
) -> None:
    is_present = (slots >= 0) & (slots < len(by_expert))
    weights = scores / scores.sum(1, keepdim=True) if normalizes else scores
    terms = by_expert[slots.where(is_present, 0)] * weights[..., None]
    is_routed = is_present.any(1)
    tokens[is_routed] = terms.where(is_present[..., None], 0).sum(1)[is_routed].to(tokens.dtype)
    counts.zero_()
