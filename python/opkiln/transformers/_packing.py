"""Recognizes a batch of packed sequences in the function that transformers gives for its mask.

That function is a nest of closures. Any nest that is not known here gets a whole mask instead.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from opkiln.ops._flash import Window

_WINDOWS: dict[str, Window] = {
    "causal_mask_function": (None, 0),
    "bidirectional_mask_function": (None, None),
}


def _maker(function: Any) -> str:
    """Returns the name of transformers' function that is this one, or that made it."""
    is_theirs = getattr(function, "__module__", None) == "transformers.masking_utils"
    return function.__qualname__.partition(".")[0] if is_theirs else ""


def _captured(function: Any, name: str) -> Any:
    return inspect.getclosurevars(function).nonlocals.get(name)


def _terms(function: Any) -> list[Any]:
    """Returns the functions that must all hold."""
    if _maker(function) == "and_masks" and (parts := _captured(function, "mask_functions")):
        return [term for part in parts for term in _terms(part)]
    # Positions rise by 1 within a sequence, so they are as far apart there as the indices are.
    if _maker(function) == "remap_positions_for_packed_sequence":
        return _terms(_captured(function, "mask_function"))
    return [function]


def recognize(mask_function: Any) -> tuple[Window, Tensor] | None:
    """Returns the window and each token's sequence, if that is all that the mask says."""
    listed = _terms(mask_function)
    terms = {_maker(each): each for each in listed}
    if len(terms) < len(listed):
        return None
    packing = terms.pop("packed_sequence_mask_function", None)
    if packing is None or (sequences := _captured(packing, "packed_sequence_mask")) is None:
        return None
    window: Window
    match sorted(terms):
        case [name] if name in _WINDOWS:
            window = _WINDOWS[name]
        case ["causal_mask_function", "sliding_window_overlay" as name]:
            window = _captured(terms[name], "sliding_window") - 1, 0
        case ["bidirectional_mask_function", "sliding_window_bidirectional_overlay" as name]:
            window = (_captured(terms[name], "sliding_window"),) * 2
        case _:
            return None
    return window, sequences


def offsets_of(sequences: Tensor) -> Tensor:
    """Takes `[batch, length]`. It waits for the GPU, as transformers has just done."""
    is_first = sequences.diff(prepend=sequences[:, :1] - 1) != 0
    bounds = torch.cat([is_first.flatten(), is_first.new_ones(1)])
    return bounds.nonzero().flatten().int()
