"""The class that opkiln 0.1.0 stored on each injected layer's config.

Pickles written by that release name this module and class, and list the fields in this order, so
none of the three may change. New configs hold a plain dict: see _patches/replaced_layer.py.
"""

from typing import Any, NamedTuple


class Replaced(NamedTuple):
    parameters: tuple[str, ...]
    refused: tuple[str, ...]
    layer_index: int
    scale: float
    is_causal: bool
    activation: Any

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        """A config that is saved again holds the plain dict, and no longer names this module."""
        return dict, (self._asdict(),)
