"""Every kernel of cross-entropy, against torch's op in float64."""

import itertools

import torch
from torch.nn import functional

from opkiln import ops
from opkiln.selftest._check import Checks
from opkiln.selftest._families._row_ops import (
    HALVES,
    ROWS,
    check_rounded,
    on_device_and_exact,
    random_inputs,
)

_CLASSES = [10, 4099]  # Several rows share a warp, and several warps share an unaligned row.
_VOCABULARY, _FEATURES = 100_003, 8  # A row is longer than shared memory can keep.


def cross_entropy(device: torch.device) -> Checks:
    for dtype, classes in itertools.product([torch.float32, *HALVES], _CLASSES):
        (logits,), target = random_inputs(dtype, classes, 1, 0), torch.randint(classes, [ROWS])
        exact, leaf = (
            logits.double().requires_grad_(),
            logits.to(device, copy=True).requires_grad_(),
        )
        losses = ops.cross_entropy(
            leaf, target.to(device, copy=True), reduction="none", dtype=torch.float32
        )
        expected = functional.cross_entropy(exact, target, reduction="none")
        yield check_rounded(f"cross_entropy of {classes} {dtype} in", losses, expected)
        (grad,), (exact_grad,) = (
            torch.autograd.grad(each, source, torch.ones(ROWS, device=each.device).to(each))
            for each, source in ((losses, leaf), (expected, exact))
        )
        yield check_rounded(f"cross_entropy of {classes}, gradient", grad, exact_grad)

    for dtype in (torch.float32, *HALVES):
        # With one feature for each token, every logit is exact.
        input, target = torch.eye(_FEATURES, dtype=dtype)[:3], torch.randint(_VOCABULARY, [3])
        (weight,) = random_inputs(dtype, _FEATURES, 1, 0, _VOCABULARY)
        (leaf, *others), (exact, wide) = on_device_and_exact(device, [input, weight])
        loss = ops.linear_cross_entropy(
            leaf.requires_grad_(), others[0], target.to(device, copy=True)
        )
        expected = functional.cross_entropy(exact.requires_grad_() @ wide.t(), target)
        yield check_rounded("linear_cross_entropy", loss, expected)
        grads = (torch.autograd.grad(*each)[0] for each in ((loss, leaf), (expected, exact)))
        yield check_rounded("linear_cross_entropy, gradient", next(grads), next(grads), roundings=2)
