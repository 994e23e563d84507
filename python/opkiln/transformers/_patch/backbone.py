"""The stack of layers, which makes the masks. For opkiln's attention it makes lazy ones.

A lazy mask means what eager attention's does to any code that reads it. The stack's own `forward`
still runs, so there is nothing to compare.
"""

from collections.abc import Iterator
from typing import Any

from torch.compiler import is_dynamo_compiling

from opkiln import _after_import
from opkiln._replacing.comparison import MismatchError, Stage
from opkiln.sdpa import _choice
from opkiln.transformers import _registration
from opkiln.transformers._patch import attention, choice
from opkiln.transformers._patch.serving import Forward, is_patched
from opkiln.transformers._patch.stand_in import StandIn
from opkiln.transformers._patch.trial import Trial

WHAT = "attention, whenever it is in 16 bits on a GPU and would not get a fused kernel of torch's"
_NO_MASKS = "none"  # transformers makes no mask for an attention whose name it does not know.
_SHAPING_MASKS = "attention_mask", "position_ids", "is_causal", *attention.CACHES


def _is_served(backbone: Any) -> bool:
    modules = [getattr(layer, "self_attn", None) for layer in backbone.layers]
    return bool(modules) and all(map(is_patched, modules))


def _needs_no_mask(config: Any, kwargs: dict[str, Any]) -> bool:
    """transformers would come to the same answer, but only by waiting for the GPU at each step.

    It looks for packed sequences in the positions, even when it has just made those itself.
    """
    is_given = any(kwargs.get(name) is not None for name in _SHAPING_MASKS)
    has_window = getattr(config, "sliding_window", None) is not None
    is_causal = getattr(config, "is_causal", True) and config._attn_implementation == "sdpa"
    return is_causal and not (is_given or has_window)


def why_not_now(backbone: Any, kwargs: dict[str, Any]) -> str | None:
    """This only chooses the form of the masks. Each attention module chooses for itself."""
    if (example := getattr(backbone.norm, "weight", None)) is None:
        return choice.NOT_YET
    head_size = backbone.layers[0].self_attn.head_dim
    return choice.why_not_ours(backbone.config, example, head_size, kwargs)


def methods(original: Any) -> dict[str, Forward]:
    _after_import.install(_registration.BY_MODULE)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _choice.why_not_transformed():
            return original.forward(self, *args, **kwargs)
        if _is_served(self) and attention.has_plain_cache(kwargs) and not why_not_now(self, kwargs):
            masks = _registration.NAME
        elif not args and _needs_no_mask(self.config, kwargs):
            masks = _NO_MASKS
        else:
            return original.forward(self, *args, **kwargs)
        config = StandIn(self.config, _attn_implementation=masks)
        return original.forward(StandIn(self, config=config), *args, **kwargs)

    return {"forward": forward}


def stages(trial: Trial) -> Iterator[Stage]:
    if not _is_served(trial.module):
        raise MismatchError("its masks stay as they are, as some attention module does")
    return iter(())
