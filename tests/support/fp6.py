"""E3M2 from its definition."""

import torch


def value_of(code):
    exponent, mantissa = code >> 2 & 7, code & 3
    magnitude = (1 + mantissa / 4) * 2.0 ** (exponent - 3) if exponent else mantissa / 16
    return -magnitude if code & 32 else magnitude


VALUES = torch.tensor([value_of(code) for code in range(64)])


def exact_linear(features, channels, bias=True):
    """Returns a layer whose weights lose nothing in FP6, as each scale is a power of two."""
    linear = torch.nn.Linear(features, channels, bias).requires_grad_(False)
    codes = VALUES[torch.randint(64, (channels, features))]
    codes[:, -1] = 28
    linear.weight.copy_(codes * 2.0 ** -torch.randint(4, 8, (channels, 1)))
    if bias:
        linear.bias.copy_(linear.bias.bfloat16())
    return linear
