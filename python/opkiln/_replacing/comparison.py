"""Compares a replacement with the module that it replaces, on small seeded inputs.

Both run in float32, where a wrong option stands out from rounding. The original is run as a copy,
so neither it, its hooks nor the random state notice.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opkiln._replacing.modules import shape_of

_TOLERANCE = 1e-3  # Of what the module adds to its input. Rounding comes to about 1e-6 of that.


class MismatchError(Exception):
    """The two differ, or else its cause is the error that kept them from being compared."""


class Stage(NamedTuple):
    name: str
    actual: Tensor
    expected: Tensor
    start: Tensor | float = 0.0  # What a residual connection has passed through to both.

    def error(self) -> float:
        """Returns the error as a share of the change from `start`, which rounding may hide."""
        if self.actual.shape != self.expected.shape:
            return math.inf
        change = (self.expected - self.start).norm() + 1e-3 * self.expected.norm()
        return float(((self.actual - self.expected).norm() / change).detach())


class Probe:
    """Makes the inputs and the weights of comparisons on one device. Use it outside autocast."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)
        # Under TF32, a GEMM rounds its inputs to 10 bits, and the modules must be allowed that.
        square = self.normal(64, 64)
        of_gemm = Stage("a product", square @ square, (square[:, :, None] * square).sum(1))
        self._tolerance = max(_TOLERANCE, 100 * of_gemm.error())

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(
            shape, generator=self._generator, device=self.device, dtype=torch.float32
        )

    def seeded(self, name: str, parameter: Tensor) -> Tensor:
        """Returns values for a parameter whose own are absent, or would hide a difference."""
        values = self.normal(*shape_of(parameter))
        if values.dim() > 1:
            return values / math.sqrt(values.size(1))
        return 0.1 * values + (name == "weight")

    def check(self, name: str, stages: Callable[[], Iterable[Stage]]) -> None:
        """Raises a MismatchError unless the two agree at each stage."""
        try:
            errors = [(stage.name, stage.error()) for stage in stages()]
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            reason = f"{name} could not be compared with its replacement ({error!r})"
            raise MismatchError(reason) from error
        for stage, difference in errors:
            if not difference <= self._tolerance:
                raise MismatchError(
                    f"The replacement of {name} differs from it by {difference:.2%} on {stage}"
                )


def copy_of(
    module: Any, convert: Callable[[str, Tensor], Tensor], stand_ins: Mapping[str, Any] = {}
) -> Any:
    """Returns a copy in eval mode, with converted parameters and buffers and nothing attached.

    `stand_ins` take the places of the attributes of those names, which are not copied.
    """
    twin = copy.copy(module)
    vars(twin).update(vars(nn.Module()), training=False, **stand_ins)
    vars(twin).pop("forward", None)
    for name, child in module._modules.items():
        if name not in stand_ins:
            twin._modules[name] = None if child is None else copy_of(child, convert)
    for ours, theirs in ((twin._parameters, module._parameters), (twin._buffers, module._buffers)):
        for name, tensor in dict.items(theirs):  # ZeRO-3's dict would gather each parameter.
            ours[name] = None if tensor is None else convert(name, tensor)
    return twin


def empty_cache(index: int) -> Any:
    """Returns a KV cache for the layer of that index."""
    import transformers

    cache: Any = transformers.DynamicCache()
    if not hasattr(cache, "layers"):  # Older releases expect the earlier layers to have run.
        for tensors in (cache.key_cache, cache.value_cache):
            tensors += [torch.empty(0, 0, 0, 0)] * index
    return cache
