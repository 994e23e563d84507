"""Checks and writes the buffers that pass between FastGen's kernels."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager

import torch

from opkiln._core import checks, in_place
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import AnyTensor, TensorSpec


def check(
    name: str, tensor: AnyTensor, dtypes: Collection[torch.dtype], **sizes: int | None
) -> None:
    """Raises unless `tensor` has one of `dtypes` and the named sizes. None allows any size."""
    checks.check(name, tensor, dtypes)
    if tensor.dim() != len(sizes) or any(
        wanted is not None and size != wanted
        for size, wanted in zip(tensor.shape, sizes.values(), strict=True)
    ):
        axes = (axis if size is None else f"{axis}={size}" for axis, size in sizes.items())
        raise ValueError(f"{name} must be [{', '.join(axes)}], not {tuple(tensor.shape)}.")


def writing(
    plan: Plan, inputs: Sequence[TensorSpec | None], **outputs: TensorSpec
) -> AbstractContextManager[list[TensorSpec]]:
    """Gives a contiguous tensor for each output. Its rows for padding tokens keep their values."""
    return in_place.writing(plan, inputs, elementwise=False, keeps_values=True, **outputs)
