"""Runs one call of `scaled_dot_product_attention`, on opkiln's kernels or on torch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkiln._core import custom_op
from opkiln._core.routing import PLAIN_TYPES
from opkiln.ops import _flash
from opkiln.ops._flash import is_plain
from opkiln.sdpa import _choice, _second_order
from opkiln.sdpa._call import Call

_is_transforming = torch._C._are_functorch_transforms_active


def _serves_traced(call: Call) -> bool:
    query, key, value = (_choice.sketch(each, call) for each in call[:3])
    sketches = query, key, value, _choice.sketch(call.attn_mask, call, is_mask=True)
    flags = tuple(map(_choice.constant, (call.dropout_p != 0, call.is_causal, call.enable_gqa)))
    return _choice.accepts_traced(call.query.device, sketches, flags, _flash.why_not_sdpa(*call))


def _serves(call: Call) -> bool:
    return _choice.takes_math_path_on_gpu(call) and _choice.accepts(
        _choice.why_not_transformed()
        or _flash.why_not_sdpa(*call)
        or _choice.why_not_on_device(call.query)
    )


def attend(call: Call, torchs: Callable[..., Any]) -> Any:
    """Takes a call on plain tensors, or on the stand-ins of the compiler or of torch.func."""
    call = call.after_autocast()
    is_traced = is_dynamo_compiling() or type(call.query) not in PLAIN_TYPES or _is_transforming()
    if not (_serves_traced(call) if is_traced else _serves(call)):
        return call.passed_to(torchs)
    output = call.passed_to(_flash.scaled_dot_product_attention)
    if is_traced or not output.requires_grad or call.dropout_p:
        return output
    return _second_order.with_torchs_derivatives(output, call, torchs)


def pass_over(call: Call) -> None:
    """Says that a call on other tensors stays with torch.

    It says nothing of a mask alone, as torch's `CausalBias` calls again with a plain one.
    """
    if is_dynamo_compiling() or all(map(is_plain, call[:3])):
        return
    if isinstance(call.query, Tensor) and custom_op.is_on_gpu(call.query):
        _choice.accepts(_flash.why_not_sdpa(*call))
