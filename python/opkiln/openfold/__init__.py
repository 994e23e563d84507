"""Stands in for OpenFold's own CUDA extension, which is a stub on ROCm."""

import sys as _sys

from opkiln.openfold import _extension

__all__ = ["enable"]


def enable() -> None:
    """Supplies `attn_core_inplace_cuda`, the in-place softmax that OpenFold imports.

    It takes the place of the module that OpenFold's `setup.py` builds, whether that is the stub,
    the CUDA build or missing. It takes any number of queries and keys, in float32, float16 or
    bfloat16. On the CPU it computes with torch. docs/openfold.md has OpenFold's flags.

    `enable` may be called more than once, before or after OpenFold is imported, and holds for this
    process only. It imports neither OpenFold nor torch.
    """
    # If OpenFold has been imported, it holds a module already, so that one's functions must change.
    module = _sys.modules["attn_core_inplace_cuda"] = (
        _sys.modules.get("attn_core_inplace_cuda") or _extension
    )
    vars(module).update(forward_=_extension.forward_, backward_=_extension.backward_)
