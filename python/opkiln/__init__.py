"""Precompiled GPU kernels for DeepSpeed and PyTorch, on AMD and NVIDIA."""

import importlib as _importlib
import types as _types

__all__ = ["deepspeed", "nn", "ops", "optim"]
__version__: str


def __getattr__(name: str) -> _types.ModuleType | str:
    # Importing opkiln alone costs nothing, and needs no torch.
    if name == "__version__":
        return str(_importlib.import_module("opkiln._code_objects").manifest().version)
    if name in __all__:
        return _importlib.import_module(f"opkiln.{name}")
    raise AttributeError(f"module 'opkiln' has no attribute {name!r}")
