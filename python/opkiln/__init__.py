"""Precompiled GPU kernels for DeepSpeed and PyTorch, on AMD and NVIDIA."""

import importlib
from types import ModuleType

__all__ = ["deepspeed", "nn", "ops", "optim"]
__version__: str


def __getattr__(name: str) -> ModuleType | str:
    # Importing opkiln alone costs nothing, and needs no torch.
    if name == "__version__":
        return str(importlib.import_module("opkiln._code_objects").manifest().version)
    if name in __all__:
        return importlib.import_module(f"opkiln.{name}")
    raise AttributeError(f"module 'opkiln' has no attribute {name!r}")
