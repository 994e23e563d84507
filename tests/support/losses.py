"""Cross-entropy with a soft cap and z-loss, from torch's own op."""

import torch
from torch.nn import functional


def reference(logits, target, weight=None, *, softcap=None, z_loss=0.0, **options):
    """It computes in the dtype of `logits`."""
    x = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    weight = None if weight is None else weight.to(x.dtype)
    target = target.to(x.dtype) if target.is_floating_point() else target
    loss = functional.cross_entropy(x, target, weight, **options)
    if not z_loss:
        return loss
    squares = z_loss * x.logsumexp(min(1, x.dim() - 1)) ** 2
    counts = torch.ones_like(squares)
    if not target.is_floating_point():
        is_kept = target != options.get("ignore_index", -100)
        squares = squares * is_kept
        counts = is_kept * (1 if weight is None else weight[target * is_kept])
    reduction = options.get("reduction", "mean")
    if reduction == "none":
        return loss + squares
    return loss + squares.sum() / (counts.sum() if reduction == "mean" else 1)


def targets(rows, classes, kind="indices"):
    if kind == "probabilities":
        return torch.randn(rows, classes).softmax(1)
    target = torch.randint(classes, [rows])
    target[1::4] = -100
    return target


def with_gradients(function, inputs, upstream):
    leaves = [each.detach().requires_grad_() for each in inputs]
    loss = function(*leaves)
    return loss, *torch.autograd.grad(loss, leaves, upstream.to(loss))
