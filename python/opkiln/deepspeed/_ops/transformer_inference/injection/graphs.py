"""Captures the parts of a layer that are the same at every call as graphs, and replays them."""

import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln import _placement

# A graph saves launches, and keeps its inputs and outputs for good. Past this many tokens, the GPU
# is the bottleneck and those tensors are large.
_MOST_TOKENS = 1024
_MOST_SHAPES = 8


class _Graph(NamedTuple):
    graph: Any
    input: Tensor
    output: Any

    def __call__(self, input: Tensor) -> Any:
        self.input.copy_(input)
        self.graph.replay()
        return self.output


class Pool:
    """The memory of one model's graphs. Only one runs at a time, so they share temporaries."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # Each GPU has its stream for capturing, and its first graph. That graph is kept because
        # torch frees a pool with the last graph that uses it.
        self._streams: dict[torch.device, Any] = {}
        self._firsts: dict[torch.device, Any] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Pool, ()

    def capture(self, function: Callable[[Tensor], Any], example: Tensor) -> _Graph:
        from deepspeed.accelerator import get_accelerator

        accelerator, input, device = get_accelerator(), example.clone(), example.device
        graph, current = accelerator.create_graph(), accelerator.current_stream(device)
        if device not in self._streams:
            self._streams[device] = accelerator.Stream(device)
        stream, first = self._streams[device], self._firsts.get(device)
        stream.wait_stream(current)
        # torch's `graph` context would synchronize and collect garbage, twice for every layer.
        with accelerator.stream(stream):
            function(input)  # This loads the kernels, and gives the GEMMs their workspace.
            # NCCL's threads go on calling the runtime, which a global capture would forbid.
            graph.capture_begin(first and first.pool(), capture_error_mode="thread_local")
            try:
                output = function(input)
            finally:
                graph.capture_end()
        current.wait_stream(stream)
        self._firsts.setdefault(device, graph)
        return _Graph(graph, input, output)


class Graphs:
    """One layer's graphs, for each shape of its input."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._captured_with: object = None
        self._by_shape: dict[Hashable, tuple[_Graph, _Graph]] = {}

    def __reduce__(self) -> tuple[type, tuple[Pool]]:
        """A copy of the layer has other weights, so it starts without graphs."""
        return Graphs, (self._pool,)

    def _is_worthwhile(self, x: Tensor) -> bool:
        place = _placement.placement(x)
        if place is None or x.is_cpu or not 0 < x.shape[:-1].numel() <= _MOST_TOKENS:
            return False
        is_in_a_graph = place.device.driver.is_capturing(place.ordinal, place.stream)
        return not is_in_a_graph and len(self._by_shape) < _MOST_SHAPES

    def run(
        self,
        x: Tensor,
        options: object,
        parts: Iterable[tuple[Any, ...]],
        before: Callable[[Tensor], tuple[Tensor, ...]],
        between: Callable[[Tensor], Tensor],
        after: Callable[..., Tensor],
    ) -> Tensor | None:
        """Returns None, and runs nothing, if graphs would not pay.

        `between` runs eagerly on the first result of `before`, and `after` takes all of them. Those
        two depend only on `options`, and on the weight and the bias that begin each of `parts`.
        """
        addresses = [each.data_ptr() for part in parts for each in part[:2] if each is not None]
        key = x.shape, x.dtype, x.device, torch.is_inference_mode_enabled()
        with self._pool.lock:
            if (options, addresses) != self._captured_with:  # The graphs are out of date.
                self._captured_with, self._by_shape = (options, addresses), {}
            graphs = self._by_shape.get(key)
            if graphs is None and not self._is_worthwhile(x):
                return None
            head = graphs[0] if graphs else self._pool.capture(before, x)
            first, *others = head(x)
            middle = between(first)
            tail = graphs[1] if graphs else self._pool.capture(lambda y: after(y, *others), middle)
            self._by_shape[key] = head, tail
            return torch.clone(tail(middle))  # The next replay overwrites the graph's own output.
