"""Puts a wrapper in place of torch's `scaled_dot_product_attention`, and takes it away.

torch's own registry of flash attention is consulted only after a fused kernel has been chosen, so
it is never reached on a card that has none.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.nn import functional

from opkiln import _after_import
from opkiln.sdpa import _serving
from opkiln.sdpa._call import Call

_BUILT_IN = torch._C._nn.scaled_dot_product_attention
_CACHE_TAG = "+opkiln.sdpa"

_replaced: Callable[..., Any] = _BUILT_IN
_is_installed = False
_is_on = False  # A module that imported the wrapper by name still calls it after `disable`.


def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Any:
    if _is_on and (call := Call.of(args, kwargs)) is not None:
        if call.is_plain():
            return _serving.attend(call, _replaced)
        _serving.pass_over(call)
    return _replaced(*args, **kwargs)


scaled_dot_product_attention.__doc__ = _BUILT_IN.__doc__


def _keep_causal_bias_working(module: ModuleType) -> None:
    """`CausalBias` knows the call by the function that `functional` has, and would miss it."""
    original = module.CausalBias.__torch_function__.__func__

    def torch_function(cls: type, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function is _BUILT_IN:
            function = functional.scaled_dot_product_attention
        return original(cls, function, *args, **kwargs)

    module.CausalBias.__torch_function__ = classmethod(torch_function)


_PATCHES = {"torch.nn.attention.bias": _keep_causal_bias_working}


def _tag_compiled_code(tag: str) -> None:
    """Keeps what is compiled with the wrapper apart from the rest, in the compiler's disk cache.

    The cache's keys do not show a call from inside torch, such as `MultiheadAttention`'s.
    """
    try:
        config: Any = importlib.import_module("torch.compiler.config")
        config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "") + tag
    except (ImportError, AttributeError):  # The older releases of torch have no such tag.
        return


def turn_on() -> None:
    global _replaced, _is_installed, _is_on
    if not _is_installed:
        # torch lists once, from `functional`, what a tensor subclass may override. If the built-in
        # function were missing, the compiler would go round the subclasses.
        torch.overrides.get_overridable_functions()
        # TorchScript cannot compile the wrapper, and so takes it for torch's op.
        torch.jit._builtins._register_builtin(
            scaled_dot_product_attention, "aten::scaled_dot_product_attention"
        )
        _after_import.install(_PATCHES)
        _replaced, _is_installed = functional.scaled_dot_product_attention, True
        functional.scaled_dot_product_attention = scaled_dot_product_attention
    _is_on = True
    _tag_compiled_code(_CACHE_TAG)


def turn_off() -> None:
    global _is_installed, _is_on
    _is_on = False
    _tag_compiled_code("")
    # If another library has since wrapped the wrapper, its work must not be undone.
    if functional.scaled_dot_product_attention is scaled_dot_product_attention:
        functional.scaled_dot_product_attention, _is_installed = _replaced, False
