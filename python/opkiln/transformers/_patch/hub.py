"""Takes modules back from the kernels of Hugging Face's Hub.

Unless told not to, newer transformers puts one in place of a module's `forward` when it loads a
model, and again at each `train()` and `eval()`. That is no choice of the user's, unlike `patch`.
"""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import NoReturn

from torch import nn

_MARK = "_kernel_repo"


class _Absent:
    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError


def opt_out(original: type) -> dict[str, object]:
    """Returns attributes with which a subclass hides the name that the Hub's kernels go by."""
    return {"kernel_layer_name": _Absent()} if hasattr(original, "kernel_layer_name") else {}


def has_kernel(module: nn.Module) -> bool:
    return _MARK in module.__dict__


def forget_kernel(module: nn.Module) -> None:
    vars(module).pop(_MARK, None)


@contextlib.contextmanager
def without_kernels(source: ModuleType) -> Iterator[None]:
    """RoPE's function is a module that all models share, and its kernel takes no CPU tensor."""
    shared = [it for it in vars(source).values() if isinstance(it, nn.Module) and has_kernel(it)]
    kernels = [vars(each).pop("forward") for each in shared]
    try:
        yield
    finally:
        for each, kernel in zip(shared, kernels, strict=True):
            each.forward = kernel
