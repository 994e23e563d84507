"""A mask that opkiln's attention reads as a pattern, and all other code as eager attention's mask.

Many models slice their mask, or add a bias to it, before attention sees it. Any shorter form of
the mask would lose its causality there, in silence.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

_METADATA = "shape", "size", "ndim", "dim", "dtype", "device", "requires_grad", "is_floating_point"


class Pattern(NamedTuple):
    queries: int
    keys: int
    used_keys: int  # A static cache has further keys, which no query sees yet.
    window: tuple[int | None, int | None]
    padding: Tensor | None = None  # `[batch, 1, 1, used keys]`, and true where a key is seen.
    offsets: Tensor | None = None  # Those of packed sequences, with the rows laid end to end.


def _name_of(function: Any) -> str:
    """A property reaches `__torch_function__` as a method of its descriptor."""
    name: str = function.__name__
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def _is_inspected_by_compiler() -> bool:
    """The compiler reads the strides and the storage of its inputs before it traces their use."""
    return not is_dynamo_compiling() and torch._guards.CompileContext.try_get() is not None


class LazyMask(Tensor):
    """It has the mask's shape and one element of memory, until something reads or writes it."""

    pattern: Pattern
    write_out: Callable[[], Tensor]
    written: Tensor | None

    def is_intact(self) -> bool:
        """Whether the pattern still holds. Only a version counter can rule out a write."""
        if self.written is None:
            return True
        return not (is_dynamo_compiling() or self.written.is_inference() or self.written._version)

    def whole(self) -> Tensor:
        if self.written is None:
            self.written = self.write_out().to(self.device, self.dtype)
        return self.written

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        if name in _METADATA or _is_inspected_by_compiler():
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(mask := args[0], LazyMask) and mask.written is None:
            # Generation, checkpointing and device maps do these, and need not cost the pattern.
            if name in ("contiguous", "detach"):
                return mask
            if name == "to":
                element = torch.empty((), dtype=mask.dtype, device=mask.device)
                if (moved := element.to(*args[1:], **kwargs)).dtype == mask.dtype:
                    return new(moved.expand(mask.shape), mask.pattern, mask.write_out)
        args, kwargs = tree_map_only(LazyMask, LazyMask.whole, (args, kwargs))
        return function(*args, **kwargs)


def new(like: Tensor, pattern: Pattern, write_out: Callable[[], Tensor]) -> LazyMask:
    mask = like.as_subclass(LazyMask)
    mask.pattern, mask.write_out, mask.written = pattern, write_out, None
    return mask
