"""Registers attention over a KV cache as two `torch.ops.opkiln` ops: one reads it, one appends."""

from typing import Any

import torch
from torch import Tensor

from opkiln._core import custom_op, in_place
from opkiln._core.masking import UNBOUNDED
from opkiln._core.plan import WIDEST_ACCESS, Plan
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._attention import Rotation
from opkiln.ops._flash import cache_fallback, kernels, padding, passes
from opkiln.ops._flash.cache_args import CacheCall, schema
from opkiln.ops._flash.kernels import CacheArgs


def _check_writable(plan: Plan, name: str, cache: TensorSpec) -> None:
    """A copy of the whole cache at each step would cost more than the attention does."""
    if not cache.is_contiguous():
        spanned = 1
        for stride, size in sorted(zip(cache.strides, cache.shape, strict=True)):
            if size > 1 and stride < spanned:
                raise ValueError(
                    f"{name} is written, but its elements share memory, as those of an expanded "
                    "tensor do; clone it."
                )
            spanned += stride * (size - 1)
    if plan.gpu is None or padding.is_needed(cache):
        return
    if cache.is_lazy or cache.strides[3] != 1 or cache.low_bits(*cache.strides[:3]) % WIDEST_ACCESS:
        raise ValueError(
            f"{name} is written in place, so each head must be dense and start at a multiple of 16 "
            "bytes; make it contiguous once, and keep that copy."
        )


def _check_distinct(keys: TensorSpec, values: TensorSpec) -> None:
    """Views that interleave in one buffer are common, and too large to search for an overlap."""
    if in_place.may_overlap(keys, values) and (
        (keys.is_contiguous() and values.is_contiguous()) or keys.low_bits() == values.low_bits()
    ):
        raise ValueError("key_cache and value_cache are both written, and share memory; clone one.")


def _apart_from_caches(plan: Plan, call: CacheCall, tensor: TensorSpec) -> TensorSpec:
    """Copies an input that appending could overwrite before it is read."""
    if any(in_place.may_overlap(tensor, cache) for cache in (call.key_cache, call.value_cache)):
        return plan.copy(plan.new_like(tensor), tensor)
    return tensor


def _append(plan: Plan, call: CacheCall, args: CacheArgs) -> CacheArgs:
    """Returns the arguments with the query rotated. On a GPU, their heads are padded already."""
    query = _apart_from_caches(plan, call, args.query)
    rotated = call.cos and plan.new_like(query)
    advances = bool((args.left != UNBOUNDED) | (args.right != UNBOUNDED))
    if plan.gpu is None:
        plan.call(cache_fallback.append, call, rotated, advances)
        return args._replace(query=rotated or query)
    key, value = (
        padding.padded(plan, _apart_from_caches(plan, call, each))
        for each in (call.key, call.value)
    )
    rotation = rotated and Rotation(
        call.cos, call.sin, call.is_interleaved, advances, rotated.unsqueeze(0)
    )
    kernels.append(plan, args._replace(query=query), key, value, rotation)
    padding.copy_back(plan, call.key_cache, args.key_cache)
    padding.copy_back(plan, call.value_cache, args.value_cache)
    plan.mark_written(call.key_cache, call.value_cache)
    return args._replace(query=rotated or query)


def _attend(plan: Plan, call: CacheCall) -> tuple[TensorSpec, TensorSpec]:
    plan.rename(**call.tensors)
    args = call.for_kernels()
    output = plan.new(call.output_shape, call.query.dtype)
    lse = plan.new(call.lse_shape, torch.float32)
    is_empty = passes.is_empty(plan, call.query, call.key_cache, call.query_offsets)
    appends = call.key is not None and bool(call.key.numel() * call.key_cache.numel() != 0)
    if plan.gpu is not None and (appends or not is_empty):
        query, key_cache, value_cache = (padding.padded(plan, each) for each in args[:3])
        args = args._replace(query=query, key_cache=key_cache, value_cache=value_cache)
    if appends or (call.cos and not is_empty):
        args = _append(plan, call, args)
    if is_empty or call.capacity == 0:
        passes.see_nothing(plan, call.sinks, output, lse)
    elif plan.gpu is None:
        plan.call(cache_fallback.attend, args, output, lse)
    else:
        with padding.writing(plan, output) as (target,):
            kernels.attend_to_cache(plan, args, target, lse)
    return output, lse


def _read(plan: Plan, *arguments: Any) -> tuple[TensorSpec, TensorSpec]:
    if (call := CacheCall(*arguments)).key is not None:
        raise ValueError("This op only reads the cache; for a new key, use append_and_attend.")
    return _attend(plan, call)


def _append_and_attend(plan: Plan, *arguments: Any) -> tuple[TensorSpec, TensorSpec]:
    (call := CacheCall(*arguments)).check()
    _check_writable(plan, "key_cache", call.key_cache)
    _check_writable(plan, "value_cache", call.value_cache)
    _check_distinct(call.key_cache, call.value_cache)
    return _attend(plan, call)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    (call := CacheCall(*arguments)).check()
    new = call.query.new_empty
    return new(call.output_shape), new(call.lse_shape, dtype=torch.float32)


READ = custom_op.define(
    "attend_to_cache" + schema("Tensor key_cache, Tensor value_cache"), _read, _fake
)
APPEND = custom_op.define(
    "append_and_attend" + schema("Tensor(a!) key_cache, Tensor(b!) value_cache"),
    _append_and_attend,
    _fake,
)
