"""Lets FastGen run on DeepSpeed's CPU accelerator, and so on the mock device."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from opkiln.deepspeed._hook import serving
from opkiln.deepspeed._patches.fastgen.limits import OP


class _NamingItsDevice:
    """The accelerator, with "cpu" as its device. Its own is a rank, which torch takes for a GPU."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def current_device(self) -> str:
        return "cpu"


def _unpin_free_list(kind: Any) -> None:
    """Makes the allocator's list in plain memory. To pin it, as DeepSpeed does, needs a GPU."""

    @functools.wraps(kind.__init__)
    def __init__(allocator: Any, num_blocks: int) -> None:
        import torch

        if num_blocks < 1:
            raise ValueError(f"The KV cache needs one block or more, not {num_blocks}.")
        allocator._num_blocks = allocator._free_blocks = num_blocks
        allocator._head, allocator._blocks = 0, torch.arange(num_blocks, dtype=torch.int32) + 1

    kind.__init__ = __init__


def patch(package: Any, modules: Sequence[ModuleType]) -> None:
    from deepspeed.accelerator import get_accelerator

    if get_accelerator()._name != "cpu" or not serving.is_offered(OP):
        return
    for module in modules:
        if "get_accelerator" in vars(module):
            vars(module)["get_accelerator"] = lambda: _NamingItsDevice(get_accelerator())
    _unpin_free_list(package.ragged.blocked_allocator.BlockedAllocator)
