"""Precompiled GPU kernels for DeepSpeed and PyTorch, on AMD and NVIDIA.

`import opkiln` needs no torch. Each of its public packages is imported when it is first used, and
`opkiln.__version__` is the version of the wheel.
"""

import importlib as _importlib
import types as _types

__all__ = ["deepspeed", "flash_attn", "nn", "openfold", "ops", "optim", "sdpa", "transformers"]
__version__: str


def __getattr__(name: str) -> _types.ModuleType | str:
    # The packages load lazily, so that `opkiln report` runs even where torch cannot be imported.
    if name == "__version__":
        return str(_importlib.import_module("opkiln._code_objects").manifest().version)
    if name in __all__:
        return _importlib.import_module(f"opkiln.{name}")
    raise AttributeError(f"module 'opkiln' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
