"""`FP6Linear`, on weights that it holds exactly."""

import itertools

import torch

import opkiln.nn
from opkiln.selftest._check import Check, Checks

_CHANNELS, _FEATURES = 70, 1096
_MAGNITUDES = [m / 16 for m in range(4)] + [m / 16 * 2**e for e in range(7) for m in range(4, 8)]


def fp6(device: torch.device) -> Checks:
    codes = torch.tensor([sign * each for sign in (1, -1) for each in _MAGNITUDES])
    weight = codes[torch.randint(64, (_CHANNELS, _FEATURES))] / 64
    weight[:, 0] = codes.max() / 64  # This makes each row's scale a power of two.
    linear = torch.nn.Linear(_FEATURES, _CHANNELS)
    linear.load_state_dict({"weight": weight, "bias": weight[:, 1]})
    layer = opkiln.nn.FP6Linear.from_linear(linear.to(device)).requires_grad_(False)
    for dtype, tokens in itertools.product([torch.float16, torch.bfloat16], [2, 7, 19, 70]):
        input = torch.randn(tokens, _FEATURES).to(dtype)
        expected = input.double() @ weight.double().t() + weight[:, 1]
        # torch's product may round partial sums to the dtype.
        slack = torch.finfo(dtype).eps * expected.abs().max().item() if tokens > 64 else 1e-4
        yield Check(
            f"FP6Linear, {tokens} tokens in {dtype}", layer(input.to(device)), expected, slack
        )
