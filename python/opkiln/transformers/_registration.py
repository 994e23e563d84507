"""Adds opkiln to each of transformers' two registries, once its module has been imported."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

NAME = "opkiln"


def _functions() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Imports both or neither: without a mask function, transformers drops padding in silence."""
    from opkiln.transformers import _attention, _masks

    return _attention.attend, _masks.make


def _register_attention(module: ModuleType) -> None:
    module.AttentionInterface.register(NAME, _functions()[0])


def _register_mask(module: ModuleType) -> None:
    module.AttentionMaskInterface.register(NAME, _functions()[1])


BY_MODULE = {
    "transformers.masking_utils": _register_mask,
    "transformers.modeling_utils": _register_attention,
}
