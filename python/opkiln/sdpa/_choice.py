"""Asks torch whether it would take its math path, and opkiln whether it can step in."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _disable_current_modes

from opkiln import _code_objects, _notices, _placement
from opkiln.sdpa._call import Call

_MATH = SDPBackend.MATH.value
_is_exporting = getattr(torch.compiler, "is_exporting", bool)  # Older releases cannot tell.


def takes_math_path_on_gpu(call: Call) -> bool:
    if _placement.placement(call.query) is None:
        return False
    try:
        return bool(call.passed_to(torch._fused_sdp_choice) == _MATH)
    except (RuntimeError, TypeError, IndexError):  # The call itself then raises torch's error.
        return False


def why_not_transformed() -> str | None:
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "opkiln's kernels have no rules for torch.func or forward-mode derivatives"
    if torch._C._is_tracing() or _is_exporting():
        return "a traced or exported model should run without opkiln"
    return None


def why_not_on_device(tensor: Tensor) -> str | None:
    place = _placement.placement(tensor)
    assert place is not None
    try:
        _code_objects.select("attention", place.device.architecture)
    except _code_objects.NoCodeError as error:
        return str(error).removesuffix(".")
    return None


def accepts(reason: str | None) -> bool:
    """Returns whether there is no reason to leave the call to torch, and says any that there is."""
    if reason is not None:
        _notices.say_once(f"leaving some attention to torch: {reason}.")
    return reason is None


class _Sketch(NamedTuple):
    """A small tensor that is like a traced one in all that torch's choice depends on."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_dense: bool
    requires_grad: bool


def constant(flag: Any) -> bool:
    """A branch has the compiler settle a symbolic flag, which `bool` leaves symbolic."""
    return True if flag else False  # noqa: SIM210


def sketch(tensor: Any, call: Call, is_mask: bool = False) -> tuple[Any, ...] | None:
    """Keeps the head size, and of other sizes only which agree, so that they can stay dynamic."""
    if tensor is None:
        return None
    shape = []
    for at in range(-tensor.dim(), 0):
        size, like = tensor.shape[at], -2 if is_mask and at == -1 else at
        if at == -1 and not is_mask:
            shape.append(operator.index(size))
        elif size == 1:
            shape.append(1)
        elif -like <= call.query.dim() and size == call.query.shape[like]:
            shape.append(64 if like == -2 else 4)
        else:
            shape.append(128 if like == -2 else 2)
    is_dense = tensor.dim() == 0 or constant(tensor.stride(-1) == 1)
    return tuple(shape), tensor.dtype, is_dense, tensor.requires_grad


def _example(sketched: _Sketch, device: torch.device) -> Tensor:
    spaced = (*sketched.shape, 1 if sketched.is_dense else 2)
    tensor = torch.empty(spaced, dtype=sketched.dtype, device=device)[..., 0]
    tensor.requires_grad = sketched.requires_grad  # torch.func forbids the method.
    return tensor


def accepts_traced(
    device: torch.device, sketches: tuple[Any, ...], flags: tuple[bool, ...], reason: str | None
) -> bool:
    """Decides for tensors that have no memory, about which torch cannot be asked."""
    has_dropout, is_causal, enable_gqa = flags
    reason = reason or why_not_transformed()
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        try:
            examples = [each and _example(_Sketch(*each), device) for each in sketches]
        except (AssertionError, RuntimeError):  # A fake tensor may be on a GPU that is not there.
            return False
        query, key, value, mask = examples
        call = Call(query, key, value, mask, 0.5 * has_dropout, is_causal, None, enable_gqa)
        return takes_math_path_on_gpu(call) and accepts(reason or why_not_on_device(query))


# The compiler then runs it while it traces. `assume_constant_result` sets the same mark, but would
# import the compiler, which takes a second.
vars(accepts_traced)["_dynamo_marked_constant"] = True
