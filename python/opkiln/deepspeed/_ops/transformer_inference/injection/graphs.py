"""Replays the parts of a layer that are the same at every call, and decides when that pays.

A layer has two graphs: one before its attention and one after. The attention stays outside, so no
graph holds a position, a mask or the KV cache.
"""

import collections
import logging
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from opkiln import _placement
from opkiln._core.dtypes import HALVES
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._placement import Placement
from opkiln.deepspeed._ops.transformer_inference.injection import capture
from opkiln.deepspeed._ops.transformer_inference.injection.block import Options, Weights

# A graph saves launches, and keeps its inputs and outputs for good. Past this many tokens, the GPU
# is the bottleneck and those tensors are large.
_MOST_TOKENS = 1024
_MOST_SHAPES = 8

# Graphs that nobody asked for must cost next to nothing. So their input is small, and they wait
# until its shape has come about as often as it takes to earn back the time of a capture.
_MOST_ELEMENTS_UNASKED = 2**15
_CALLS_BEFORE_UNASKED = 32

# This is the mode of `torch.set_default_device`. A layer makes each tensor beside another.
_HARMLESS_MODES: tuple[type, ...] = (DeviceContext,)
_is_any_function_mode_enabled = torch._C._is_torch_function_mode_enabled


class Stages(Protocol):
    """The first and the last depend on nothing but their arguments, `options` and `weights`."""

    options: Options
    weights: Weights

    def before_attention(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the packed QKV, and the input of the attention sublayer."""

    def attend_into(self, context: Tensor, packed: Tensor) -> None: ...

    def after_attention(self, context: Tensor, x: Tensor, normed: Tensor) -> Tensor: ...


class _Captured(NamedTuple):
    """The tensors are those whose addresses the two graphs hold."""

    pool: capture.Pool
    replay_before: Callable[[], None]
    replay_after: Callable[[], None]
    x: Tensor
    packed: Tensor
    normed: Tensor
    context: Tensor
    output: Tensor


@planned
def _whereabouts(plan: Plan, weights: Weights) -> tuple[Any, ...]:
    """Returns all that a graph assumes of the weights: their addresses and their layouts."""
    specs = [each for part in weights.parts() for each in part[:2] if each is not None]
    # `int` makes these constants of the plan, which cost nothing to return or to compare.
    layouts = tuple((it.dtype, it.is_lazy, *map(int, it.shape + it.strides)) for it in specs)
    return layouts, *(each.base.address for each in specs)


def _capture(pool: capture.Pool, stages: Stages, example: Tensor) -> _Captured:
    weight, _, has_inputs_first = stages.weights.attention_output
    # Tensors made in inference mode could not be written outside it.
    with pool.lock, torch.inference_mode(False), torch.no_grad():
        x = example.new_zeros(example.shape)
        context = x.new_zeros(*x.shape[:2], weight.size(0 if has_inputs_first else 1))
        before, (packed, normed) = pool.capture(stages.before_attention, x)
        after, output = pool.capture(stages.after_attention, context, x, normed)
    return _Captured(pool, before.replay, after.replay, x, packed, normed, context, output)


def _would_skip_a_mode() -> bool:
    modes = _get_current_function_mode_stack()
    return not all(isinstance(each, _HARMLESS_MODES) for each in modes)


class Graphs:
    """One layer's graphs, for each stream and each shape of its input."""

    _has_failed_unasked = False  # What failed for one layer would for all, so they share this.

    def __init__(self, are_asked_for: bool) -> None:
        self.are_asked_for = are_asked_for
        self._by_shape: dict[Hashable, _Captured] = {}
        self._calls: dict[Hashable, float] = collections.defaultdict(int)
        self._assumed: object = None

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        """A copy of the layer has other weights, so it starts without graphs."""
        return Graphs, (self.are_asked_for,)

    @property
    def are_captured(self) -> bool:
        return bool(self._by_shape)

    def _would_pay(self, x: Tensor, place: Placement) -> bool:
        if self.are_asked_for:
            return 0 < x.shape[:-1].numel() <= _MOST_TOKENS
        # Graphs have not been run on AMD's GPUs. In float32, one would miss a switch of TF32.
        is_known = place.vendor == "cuda" and x.dtype in HALVES
        return is_known and 0 < x.numel() <= _MOST_ELEMENTS_UNASKED

    def _capture_if_due(
        self, key: Hashable, stages: Stages, x: Tensor, place: Placement
    ) -> _Captured | None:
        if len(self._by_shape) >= _MOST_SHAPES:
            return None
        if not self.are_asked_for:
            self._calls[key] += 1
            if self._calls[key] < _CALLS_BEFORE_UNASKED or Graphs._has_failed_unasked:
                return None
            self._calls[key] = 0
        if (pool := capture.pool_for(x, place)) is None:
            return None
        if not (self.are_asked_for or capture.would_go_unnoticed()):
            return None
        try:
            return self._by_shape.setdefault(key, _capture(pool, stages, x))
        except Exception as error:
            if self.are_asked_for:
                raise
            if isinstance(error, torch.OutOfMemoryError):
                self._calls[key] = -math.inf  # The layer may still fit without graphs.
            else:
                Graphs._has_failed_unasked = True
                logging.getLogger(__name__).warning(
                    "opkiln: Capturing a graph failed (%s), so injected layers go on without new "
                    "ones. Pass enable_cuda_graph=False to skip the attempt.",
                    repr(error),  # A log's record would keep the error's frames, and so the model.
                )
            return None

    def run(self, stages: Stages, x: Tensor) -> Tensor | None:
        """Returns the layer's output. If it returns None, the caller must run the layer."""
        place = _placement.placement(x)
        if place is None or not self._would_pay(x, place):
            return None
        if _is_any_function_mode_enabled() and _would_skip_a_mode():
            return None
        if place.device.driver.is_capturing(place.ordinal, place.stream):
            return None
        if (assumed := (stages.options, _whereabouts(stages.weights))) != self._assumed:
            self._by_shape.clear()
            self._calls.clear()
            self._assumed = assumed
        key = x.shape, x.dtype, place
        graphs = self._by_shape.get(key) or self._capture_if_due(key, stages, x, place)
        if graphs is None:
            return None
        with graphs.pool.lock:
            graphs.x.copy_(x)
            graphs.replay_before()
            stages.attend_into(graphs.context, graphs.packed)
            graphs.replay_after()
            return graphs.output.clone()  # The next replay overwrites the graph's own output.
