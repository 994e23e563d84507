"""DeepSpeed's `deepspeed_shm_comm` op: an all-reduce of CPU tensors through shared memory.

DeepSpeed calls `initialize`, and then two ops in `torch.ops.deepspeed`.
"""

import functools

import torch

from opkiln._all_reduce.world import sum_over_world
from opkiln._core import custom_op

__all__ = ["all_reduce_", "initialize", "vector_kernel_level"]

_NAMESPACE = "deepspeed"


def _summed(tensor: torch.Tensor) -> torch.Tensor:
    return sum_over_world(tensor.clone())


@functools.cache
def define_ops(namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define("inference_all_reduce(Tensor self) -> Tensor")
    library.define("inference_all_reduce_(Tensor(a!) self) -> Tensor(a!)")
    library.impl("inference_all_reduce", _summed, "CPU")
    library.impl("inference_all_reduce", torch.empty_like, "Meta")
    library.impl("inference_all_reduce_", sum_over_world, "CPU")
    library.impl("inference_all_reduce_", lambda tensor: tensor, "Meta")
    summed = getattr(torch.ops, namespace).inference_all_reduce.default
    library.impl(
        "inference_all_reduce_", lambda tensor: tensor.copy_(summed(tensor)), "Functionalize"
    )
    return library


def initialize(size: int, rank: int) -> None:
    """Defines the torch ops. Ranks connect at their first sum, so a job with none pays nothing."""
    if not 0 <= rank < size:
        raise ValueError(f"rank must be at least 0 and less than size, not {rank} of {size}.")
    define_ops(_NAMESPACE)


def all_reduce_(tensor: torch.Tensor) -> torch.Tensor:
    """Sums in place. It bypasses the dispatcher, which costs as much as a small sum, unless a
    tracer or a tensor subclass must see the call.
    """
    if type(tensor) in custom_op.PLAIN_TYPES and not custom_op.in_dispatch_mode():
        return sum_over_world(tensor)
    torch.ops.deepspeed.inference_all_reduce_(tensor)
    return tensor


def vector_kernel_level() -> int:
    """Returns 2, at which DeepSpeed sends every dtype here. opkiln has code for any x86-64 CPU."""
    return 2
