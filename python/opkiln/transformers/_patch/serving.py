"""What a replacement asks at each call, since a model can change after it has been patched."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module

from opkiln._core.dtypes import DTYPES
from opkiln._core.routing import PLAIN_TYPES
from opkiln.sdpa import _choice
from opkiln.transformers._patch import hub

Forward = Callable[..., Any]


def can_serve(*tensors: torch.Tensor) -> bool:
    """float64, sharded tensors, `torch.func` and exported models all stay with torch."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or tensor.dtype not in DTYPES:
            return False
    if is_dynamo_compiling():
        return not _choice.is_exporting()
    return _choice.why_not_transformed() is None


def is_recorded_eagerly(tensor: torch.Tensor) -> bool:
    """Whether a backward pass will follow that the compiler does not fuse by itself."""
    return not is_dynamo_compiling() and torch.is_grad_enabled() and tensor.requires_grad


def is_patched(module: object) -> bool:
    return hasattr(type(module), "_is_opkilns")


def hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Returns every table of hooks that a call of the module runs."""
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_forward_pre_hooks,
        torch_module._global_backward_hooks,
        torch_module._global_backward_pre_hooks,
    )


def can_bypass(module: nn.Module) -> bool:
    """Whether nobody would notice if the module's work were fused into another's."""
    has_own_forward = "forward" in module.__dict__ and not hub.has_kernel(module)
    return not has_own_forward and not sum(map(len, hooks_of(module)))
