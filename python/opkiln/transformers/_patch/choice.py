"""Chooses between torch's attention and opkiln's, at each call.

A model is often patched before it has moved to its GPU, or before autocast has set its dtype.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from opkiln._core import custom_op
from opkiln._core.dtypes import HALVES
from opkiln.ops._flash import MAX_HEAD_SIZE

NOT_YET = "it is not in 16 bits on a GPU"
_FUSED = "flash", "efficient", "cudnn"


def torch_has_fused_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """It heeds `sdpa_kernel`, and ROCm's switch for experimental cards."""
    switches = torch._C._get_flash_sdp_enabled, torch._C._get_mem_efficient_sdp_enabled
    enabled = *(each() for each in switches), torch._C._get_cudnn_sdp_enabled()
    return _ask_torch(device, dtype, head_size, enabled)


@functools.cache
def _ask_torch(device: torch.device, dtype: torch.dtype, head_size: int, enabled: object) -> bool:
    backends: Any = torch.backends.cuda
    heads = torch.empty(1, 1, 8, head_size, dtype=dtype, device=device, requires_grad=True)
    has_groups = hasattr(backends.SDPAParams, "enable_gqa")  # Older releases lack the argument.
    call = backends.SDPAParams(heads, heads, heads, None, 0.0, True, *[False][:has_groups])
    tests = (getattr(backends, f"can_use_{name}_attention", None) for name in _FUSED)
    return any(test(call) for test in tests if test)


vars(torch_has_fused_kernel)["_dynamo_marked_constant"] = True  # As in sdpa/_choice.py.


def why_not_ours(config: Any, example: Tensor, head_size: int, kwargs: Any) -> str | None:
    """`example` has the device of the heads, and their dtype outside autocast."""
    name = config._attn_implementation or "eager"
    if name not in ("eager", "sdpa"):
        return f'the model has attn_implementation="{name}"'
    if kwargs.get("output_attentions", config.output_attentions):
        return "opkiln's attention has no weights to output"
    if name == "sdpa" and getattr(config, "attn_logit_softcapping", None):
        return 'sdpa has no soft cap, so load the model with attn_implementation="eager"'
    if head_size > MAX_HEAD_SIZE:
        return f"its heads are larger than {MAX_HEAD_SIZE}"
    dtype = custom_op.autocast_dtype(example) or example.dtype
    if dtype not in HALVES or not custom_op.is_on_gpu(example):
        return NOT_YET
    if name == "sdpa" and torch_has_fused_kernel(example.device, dtype, head_size):
        return "torch has a fused attention kernel for this card"
    return None
