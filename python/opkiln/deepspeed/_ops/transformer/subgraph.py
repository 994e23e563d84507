"""Lets one autograd node differentiate a part of its work with torch's own derivatives.

The part is recorded as a graph of its own, which holds no memory. Whatever it saves goes to the
node, so that saved-tensor hooks, activation checkpointing and `retain_graph` treat those tensors
like the node's others.
"""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

_are_hooks_enabled = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]


def are_hooks_disabled() -> bool:
    """Neither a subgraph nor torch's checkpointing works under `disable_saved_tensors_hooks`."""
    return not is_dynamo_compiling() and not _are_hooks_enabled()


def _hollow_out(tensor: Tensor) -> None:
    """Drops the tensor's memory, and leaves its shape and its place in the graph."""
    tensor.data = tensor.new_empty_strided(tensor.shape, [0] * tensor.dim())


class Subgraph:
    """The derivative of one call of a function."""

    def __init__(self) -> None:
        self._saved: list[Tensor] = []
        self._lock = threading.Lock()  # Several threads may differentiate a retained graph.

    def record(
        self, function: Callable[..., Tensor], *inputs: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns `function(*inputs)`, and the tensors that `gradients` will need."""
        saved = self._saved  # The graph keeps the hooks, so they must not keep `self`.

        def pack(tensor: Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        self._leaves = [each.detach().requires_grad_() for each in inputs]
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, saved.__getitem__):
            # A view would hold on to its base. This is an alias that autograd takes for no view.
            output = function(*self._leaves)
            self._root = torch.ops.aten._unsafe_view.default(output, output.shape)
        results = output.detach(), saved.copy()
        saved.clear()
        for tensor in (self._root, *self._leaves):
            _hollow_out(tensor)
        return results

    def gradients(self, saved: Sequence[Tensor], output_grad: Tensor) -> tuple[Tensor, ...]:
        """Returns the gradient of each input."""
        with self._lock:
            self._saved += saved
            try:
                return torch.autograd.grad(self._root, self._leaves, output_grad, retain_graph=True)
            finally:
                self._saved.clear()
