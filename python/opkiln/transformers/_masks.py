"""The mask function of `attn_implementation="opkiln"`.

Its result always means what eager attention's mask does. Where it is only a window, padding or
packed sequences, it is never written out, and the kernels skip the tiles that it hides.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from opkiln.ops._flash import Window
from opkiln.transformers import _lazy_mask, _packing
from opkiln.transformers._lazy_mask import Pattern


def _window(given: dict[str, Any]) -> Window | None:
    """transformers allows a skip only for its plain patterns, which have at most a local size."""
    size = given.get("local_size")
    if size is not None and size == getattr(given.get("config"), "attention_chunk_size", None):
        return None
    if given.get("allow_is_causal_skip"):
        return None if size is None else size - 1, 0
    return (size, size) if given.get("allow_is_bidirectional_skip") else None


def _windowed(given: dict[str, Any], window: Window) -> Pattern | None:
    queries, keys, first = given["q_length"], given["kv_length"], given.get("kv_offset", 0)
    start, used = given.get("q_offset", 0), keys
    if window != (None, None):
        if isinstance(start, Tensor) or isinstance(first, Tensor):  # The host cannot read them.
            return None
        # The kernels align the last query with the last key.
        used = start + queries - first
        if not 0 < used <= keys or (used < keys and window[1] != 0):
            return None
    if (padding := given.get("attention_mask")) is not None:
        if padding.dim() != 2 or padding.shape[1] < first + used:
            return None
        padding = padding[:, None, None, first : first + used].bool()
    return Pattern(queries, keys, used, window, padding)


def _packed(given: dict[str, Any]) -> Pattern | None:
    from transformers.utils.import_utils import is_tracing

    # How many sequences there are depends on the data, which a graph cannot.
    if is_tracing() or given.get("attention_mask") is not None:
        return None
    if (found := _packing.recognize(given.get("mask_function"))) is None:
        return None
    (window, sequences), length = found, given["q_length"]
    if sequences.shape != (given["batch_size"], length) or given["kv_length"] != length:
        return None
    return Pattern(length, length, length, window, None, _packing.offsets_of(sequences))


def make(**given: Any) -> Tensor | None:
    from transformers.masking_utils import eager_mask

    write_out: Any = functools.partial(eager_mask, **given)
    pattern = None
    if "q_length" in given:  # Older releases give the positions only as a tensor.
        window = _window(given)
        if window == (None, None) and given.get("attention_mask") is None:
            return None
        pattern = _packed(given) if window is None else _windowed(given, window)
    if pattern is None:
        mask: Tensor | None = write_out()
        return mask
    element = torch.empty((), dtype=given.get("dtype", torch.float32), device=given.get("device"))
    like = element.expand(given["batch_size"], 1, pattern.queries, pattern.keys)
    write_out = functools.partial(write_out, allow_is_bidirectional_skip=False)
    return _lazy_mask.new(like, pattern, write_out)
