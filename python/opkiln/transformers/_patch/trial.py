"""Runs copies of a module with its own class and with its replacement, for the comparison.

No replacement looks inside a projection, so cheap functions stand in for those. The comparison then
takes milliseconds on the CPU, whether the real ones are huge, quantized, adapted or sharded.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opkiln._replacing.comparison import Probe, Stage, copy_of

BATCH, TOKENS = 2, 5


class _Projection(nn.Module):
    """A linear map in which each output is a multiple of one input."""

    def __init__(self, factors: Tensor, picks: Tensor) -> None:
        super().__init__()
        self._factors, self._picks = factors, picks

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self._picks % x.size(-1)] * self._factors


class Trial:
    def __init__(self, probe: Probe, module: Any, replacement: type) -> None:
        self.probe, self.module, self._replacement = probe, module, replacement

    def projection(self, outputs: int, gain: float = 1.0) -> nn.Module:
        return _Projection(gain * self.probe.normal(outputs), self.probe.normal(outputs).argsort())

    def _converted(self, name: str, tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter) or tensor.is_floating_point()
        return self.probe.seeded(name, tensor) if is_weight else tensor.cpu()

    def stages(
        self,
        input: Tensor,
        run: Callable[[Any, Tensor], Mapping[str, Tensor]],
        stand_ins: Mapping[str, Any] = {},
    ) -> Iterator[Stage]:
        """Yields each result of `run(module, input)`, and the gradient of them all."""
        reference = copy_of(self.module, self._converted, stand_ins)
        for each in reference.modules():  # A model's own `train` may download kernels.
            each.training = True
        replaced = copy.copy(reference)
        replaced.__class__ = self._replacement
        leaves, results = [input.clone().requires_grad_() for _ in range(2)], []
        for module, leaf in zip((replaced, reference), leaves, strict=True):
            with torch.random.fork_rng(devices=[]):  # Both draw the same dropout.
                results.append(run(module, leaf))
        actual, expected = results
        yield from (Stage(name, actual[name], expected[name]) for name in expected)

        grads = [self.probe.normal(*each.shape) for each in expected.values()]
        pairs = zip(results, leaves, strict=True)
        found = [torch.autograd.grad([*each.values()], leaf, grads)[0] for each, leaf in pairs]
        yield Stage("its input's gradient", *found)
