"""Every kernel of cross-entropy, against torch's op in float64."""

import itertools

import torch
from torch.nn import functional

from opkiln import ops
from opkiln._core.dtypes import DTYPES
from opkiln.selftest._check import Check, Checks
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
        # With one feature that is not zero, every logit is exact. The gradient of one token's bias
        # is that of its logits, so each class is checked, and no long sum of torch's comes between.
        input, target = torch.eye(1, _FEATURES, dtype=dtype), torch.randint(_VOCABULARY, [1])
        (weight,) = random_inputs(dtype, _FEATURES, 1, 0, _VOCABULARY)
        layer = [input, weight, torch.zeros(_VOCABULARY, dtype=dtype)]
        (*factors, bias), (*exact_factors, exact) = on_device_and_exact(device, layer)
        loss = ops.linear_cross_entropy(
            factors[0], factors[1], target.to(device, copy=True), linear_bias=bias.requires_grad_()
        )
        exact_logits = functional.linear(exact_factors[0], exact_factors[1], exact.requires_grad_())
        expected = functional.cross_entropy(exact_logits, target)
        yield check_rounded("linear_cross_entropy", loss, expected)
        (grad,), (exact_grad,) = (
            torch.autograd.grad(*it) for it in ((loss, bias), (expected, exact))
        )
        limits = torch.finfo(dtype)
        slack = (1e-5 + limits.eps) * exact_grad.abs() + limits.tiny * limits.eps
        yield Check(f"linear_cross_entropy, gradient {DTYPES[dtype]}", grad, exact_grad, slack)
