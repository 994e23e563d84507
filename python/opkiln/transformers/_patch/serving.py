"""What a replacement asks at each call, since a model can change after it has been patched."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module

from opkiln._core.dtypes import DTYPES
from opkiln._core.routing import PLAIN_TYPES
from opkiln._replacing import modules
from opkiln.sdpa import _choice
from opkiln.transformers._patch import hub

Forward = Callable[..., Any]

# These hooks only gather a module's weights, and do not care what it takes or returns.
GATHERING_HOOKS = (
    *modules.ZERO_HOOKS,
    "torch.distributed.fsdp.",
    "torch.distributed._composable.fsdp.",
)

_LAST_ANSWERS: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def can_serve(*tensors: torch.Tensor) -> bool:
    """float64, sharded tensors, `torch.func` and exported models all stay with torch."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or tensor.dtype not in DTYPES:
            return False
    if is_dynamo_compiling():  # Up to torch 2.11, `is_exporting()` is true in any traced code.
        return not getattr(torch.compiler, "_is_exporting_flag", False)
    return _choice.why_not_transformed() is None


def is_recorded_eagerly(tensor: torch.Tensor) -> bool:
    """Whether a backward pass will follow that the compiler does not fuse by itself."""
    return not is_dynamo_compiling() and torch.is_grad_enabled() and tensor.requires_grad


def is_patched(module: object) -> bool:
    return hasattr(type(module), "_is_opkilns")


def _has_hook(module: nn.Module, known_owners: tuple[str, ...]) -> bool:
    tables = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_forward_pre_hooks,
        torch_module._global_backward_hooks,
        torch_module._global_backward_pre_hooks,
    )
    return sum(map(len, tables)) > 0 and modules.has_other_hook(known_owners, *tables)


def is_watched(module: nn.Module, known_owners: tuple[str, ...] = ()) -> bool:
    """Whether a call of the module runs a hook from any other code than that of `known_owners`.

    A checkpointed layer must save the same tensors when the backward pass runs it again. So the
    answer is then that of the forward pass, even if the hook has since been removed. Ask before
    asking whether gradients are on, as a reentrant checkpoint's forward pass has them off.
    """
    if is_dynamo_compiling():
        return _has_hook(module, known_owners)
    if torch._C._current_graph_task_id() != -1 and module in _LAST_ANSWERS:
        return _LAST_ANSWERS[module]
    answer = _LAST_ANSWERS[module] = _has_hook(module, known_owners)
    return answer


def can_bypass(module: nn.Module) -> bool:
    """Whether nobody would notice if the module's work were fused into another's."""
    has_own_forward = "forward" in module.__dict__ and not hub.has_kernel(module)
    return not has_own_forward and not is_watched(module)
