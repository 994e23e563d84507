"""Tells which parts of torch must see a call. python/native/plans/router.h has the rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from opkiln import _native
from opkiln._core import planning

PLAIN_TYPES = frozenset([torch.Tensor, torch.nn.Parameter])

_MODES = (
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
)


def in_dispatch_mode() -> bool:
    """Whether some mode of torch's, other than its compiler, must see every op."""
    count_modes, is_transforming, is_tracing = _MODES
    return count_modes() > 0 or forward_ad._current_level >= 0 or is_transforming() or is_tracing()


def router(
    direct: Callable[..., Any],
    differentiable: Callable[..., Any],
    dispatched: Callable[..., Any],
    *other_modes: Callable[[], bool],
) -> Callable[..., Any]:
    """Returns a function that passes its arguments on to whichever of the three suits them."""
    ways = direct, differentiable, dispatched
    return _native.router(planning.ENVIRONMENT, _MODES + other_modes, forward_ad, *ways)


_is_unobserved = router(lambda *_: True, lambda *_: False, lambda *_: False)


def is_unobserved(*tensors: torch.Tensor | None) -> bool:
    """Whether no part of torch needs to see a call on these tensors."""
    return not is_dynamo_compiling() and bool(_is_unobserved(*tensors))
