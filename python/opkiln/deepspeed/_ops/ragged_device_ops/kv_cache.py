"""Writes a batch's keys and values to the paged KV cache, with or without RoPE."""

import torch
from torch import Tensor

from opkiln._core import checks, scalars
from opkiln._core.dtypes import DTYPES
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops import _buffers
from opkiln.deepspeed._ops.ragged_device_ops import metadata
from opkiln.ops import _ragged, _rope

# The kernel numbers the rows of keys and values in 32 bits.
_MOST_SLOTS = 2**31 - 1


def _check_rotation(rotation: _ragged.Rotation, q: TensorSpec, size: int) -> None:
    _buffers.check("inv_freq", rotation.frequencies, (torch.float32,), pairs=None)
    if (columns := 2 * rotation.frequencies.size(0)) > size:
        raise ValueError(f"rotary_dim must be at most the head size of {size}, not {columns}.")
    (rows, width), (row_stride, stride) = q.shape, q.strides
    if q.is_lazy or (stride != 1) | ((rows > 1) & (row_stride < width)):
        raise ValueError("q rotates in place, so it needs dense rows; make it contiguous.")


def append(
    plan: Plan,
    kv_cache: TensorSpec,
    tokens: tuple[TensorSpec, TensorSpec, TensorSpec],
    rotation: _ragged.Rotation | None,
    described: tuple[TensorSpec, ...],
) -> None:
    """`tokens` has q, k and v, and `described` has the four tensors that describe the batch."""
    batch, (q, k, v) = metadata.batch(*described), tokens
    plan.rename(q=q, k=k, v=v)
    axes = {"blocks": None, "block_size": None, "halves": 2, "kv_heads": None, "head_size": None}
    _buffers.check("kv_cache", kv_cache, DTYPES, **axes)
    if not kv_cache.is_dense() or kv_cache.numel() == 0:
        raise ValueError("kv_cache is written in place, so it must be contiguous, and not empty.")
    if (slots := kv_cache.size(0) * kv_cache.size(1)) > _MOST_SLOTS:
        raise ValueError(f"kv_cache may hold 2^31 - 1 tokens, not {slots}; use fewer blocks.")
    (key_heads, size), dtypes = kv_cache.shape[3:], (kv_cache.dtype,)
    _buffers.check("q", q, dtypes, tokens=None, width=None)
    _buffers.check("k", k, dtypes, tokens=q.size(0), width=key_heads * size)
    _buffers.check("v", v, dtypes, tokens=q.size(0), width=key_heads * size)
    if q.size(1) % size:
        raise ValueError(f"q must have whole heads of {size}, not {q.size(1)} columns.")
    if rotation is not None:
        _check_rotation(rotation, q, size)
        plan.mark_written(q)
    _ragged.append(plan, batch, tokens, kv_cache, rotation)
    plan.mark_written(kv_cache)


_append = planned(append)


def linear_kv_copy(kv_cache: Tensor, q: Tensor, k: Tensor, v: Tensor, *described: Tensor) -> None:
    _append(kv_cache, (q, k, v), None, described)


def kv_trained_rotary_embeddings(
    kv_cache: Tensor, q: Tensor, k: Tensor, v: Tensor, inv_freq: Tensor, *described: Tensor
) -> None:
    """Rotates `q` in place. `k` stays as it is, and its rotation goes to the cache."""
    rotation = _ragged.Rotation(inv_freq)  # type: ignore[arg-type]
    _append(kv_cache, (q, k, v), rotation, described)


def kv_rotary_embeddings(
    kv_cache: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotary_dim: int,
    theta_base: float,
    *described: Tensor,
) -> None:
    """The same, with the frequency theta_base ** (-2 * i / rotary_dim) for pair i."""
    checks.check("q", q)
    columns, base = (
        scalars.integer("rotary_dim", rotary_dim),
        scalars.real("theta_base", theta_base),
    )
    if columns <= 0 or columns % 2 or not base > 0:
        raise ValueError(
            f"rotary_dim must be even, and it and theta_base positive, not {columns} and {base}."
        )
    inv_freq = _rope.frequencies(columns // 2, base, q.device)
    kv_trained_rotary_embeddings(kv_cache, q, k, v, inv_freq, *described)
