"""Gathers tokens from a batch of sequences, or scatters them back, for random-LTD."""

import torch
from torch import Tensor

from opkiln._core.plan import Plan
from opkiln._core.row_kernels import RowKernels
from opkiln._core.tensor_spec import TensorSpec

INDEX_DTYPES = (torch.int32, torch.int64)

_MOVE = RowKernels("tokens", "move_tokens")
_MAX_INDEX = 2**31 - 1


def _narrow(indices: Tensor, narrowed: Tensor) -> None:
    narrowed.copy_(indices.clamp(-1, _MAX_INDEX))


def as_int32(plan: Plan, indices: TensorSpec) -> TensorSpec:
    """Returns the indices as contiguous int32. An index that was out of range still is."""
    if indices.dtype == torch.int32:
        return plan.dense(indices)
    plan.call(_narrow, indices, narrowed := plan.new_like(indices, torch.int32))
    return narrowed


def with_dense_tokens(plan: Plan, sequences: TensorSpec) -> TensorSpec:
    """Returns [batch, tokens, channels] with contiguous channels, copying only if it must."""
    is_dense = not sequences.is_lazy and (sequences.stride(2) == 1) | (sequences.size(2) == 1)
    return sequences if is_dense else plan.dense(sequences)


def _sequences(spec: TensorSpec) -> dict[str, object]:
    batch_stride, token_stride, _ = (stride * spec.itemsize for stride in spec.strides)
    return {"address": spec, "batch_stride": batch_stride, "token_stride": token_stride}


def move(
    plan: Plan, all: TensorSpec, chosen: TensorSpec, positions: TensorSpec, *, scatters: bool
) -> None:
    """Copies tokens from `all` to `chosen`, or back if `scatters`. The shapes have been checked.

    Both tensors are [batch, tokens, channels], with contiguous channels.
    """
    batch, chosen_length, channels = chosen.shape
    if all.size(1) > _MAX_INDEX:
        raise ValueError(f"A sequence may have 2^31 - 1 tokens, not {all.size(1)}.")
    _MOVE.launch(
        plan,
        batch * chosen_length,
        channels * chosen.itemsize,
        all=_sequences(all),
        chosen=_sequences(chosen),
        positions=as_int32(plan, positions),
        length=all.size(1),
        chosen_length=chosen_length,
        scatters=scatters,
    )
