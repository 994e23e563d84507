"""8-bit moments, and their saved form, which is bitsandbytes'.

The optimizer keeps each group's two scales side by side in `absmax`, so that the kernel takes one
address for both. The saved form has `absmax1` and `absmax2`, and the codebooks that give the codes
their meaning.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opkiln._multi_tensor.rules import ADAM_8BIT
from opkiln.optim import _shards, _state, _state_dict

# bitsandbytes nests its tensors under this key, where FSDP1 does not try to gather them.
_NEST = "__bnb_optimizer_quant_state__"
_CODES = ADAM_8BIT.state[:2]
_SCALES, _CODEBOOKS = ("absmax1", "absmax2"), ("qmap1", "qmap2")
_FEWEST_ELEMENTS = 4096


@functools.cache
def codebook(is_signed: bool) -> Tensor:
    """Returns the value of each code. kernels/adam8bit/codebook.h describes them."""
    levels = []
    for decade in range(7):
        cells = 2**decade * (1 if is_signed else 2)
        edges = torch.linspace(0.1, 1, cells + 1, dtype=torch.float32, device="cpu")
        levels.append((edges[:-1] + edges[1:]) / 2 * 10.0 ** (decade - 6))
    positive = torch.cat(levels)
    negative = [-positive.flip(0)] if is_signed else []
    return torch.cat([*negative, positive.new_zeros(1), positive, positive.new_ones(1)])


def suits(param: Tensor) -> bool:
    """Small tensors, such as norms and biases, have little to save and much to lose."""
    is_large = param.numel() >= _FEWEST_ELEMENTS
    return is_large and _shards.has_whole_groups(param, ADAM_8BIT.group_size)


def is_coded(entries: object) -> bool:
    return isinstance(entries, dict) and "absmax" in entries


def _new_codes(param: Tensor) -> Tensor:
    return torch.zeros_like(param, dtype=torch.uint8, memory_format=torch.contiguous_format)


def new(param: Tensor) -> dict[str, Tensor]:
    """With scales of zero, every code stands for zero."""
    local = _shards.local(param)
    scales = local.new_zeros(ADAM_8BIT.shape_of_scales(local.numel()), dtype=torch.float32)
    return {key: _new_codes(param) for key in _CODES} | {
        "absmax": _shards.spread_like(scales, param)
    }


def to_saved(entries: dict[str, Any]) -> dict[str, Any]:
    """bitsandbytes would round a step count that is a tensor to its parameter's dtype."""
    saved: dict[str, Any] = entries | {"step": int(entries["step"])}
    # Wider moments stay outside the nest, so that torch.distributed.checkpoint, which goes by the
    # keys, never copies one kind into the other.
    if is_coded(entries):
        scales = saved.pop("absmax")
        nest = saved[_NEST] = {key: saved.pop(key) for key in _CODES}
        for at in range(2):
            nest[_SCALES[at]] = scales[:, at].clone(memory_format=torch.contiguous_format)
            nest[_CODEBOOKS[at]] = codebook(at == 0).to(scales.device, copy=True)
    return saved


def unnested(saved: Mapping[str, Any]) -> dict[str, Any]:
    entries = dict(saved)
    if isinstance(entries.get(_NEST), Mapping):
        entries.update(entries.pop(_NEST))
    return entries


def _check_codebook(name: str, saved: object, is_signed: bool) -> None:
    ours = codebook(is_signed)
    is_alike = isinstance(saved, Tensor) and saved.shape == ours.shape and not saved.is_meta
    if not (is_alike and torch.allclose(_shards.local(saved).to(ours), ours, 1e-5, 0)):
        raise ValueError(f"The saved {name} is not bitsandbytes' dynamic codebook.")


def from_saved(name: str, entries: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """Checks one parameter's saved codes, and returns them as the optimizer keeps them."""
    _state.check_keys(name, entries, [*_CODES, *_SCALES, *_CODEBOOKS])
    if not _shards.has_whole_groups(param, ADAM_8BIT.group_size):
        raise ValueError(
            f"The saved state of {name} is in 8 bits, and the parameter's shards would now cut its "
            f"groups of {ADAM_8BIT.group_size}; load it on the number of ranks that saved it."
        )
    state = new(param)
    groups = state["absmax"].size(0)
    for at, (codes, scales, levels) in enumerate(zip(_CODES, _SCALES, _CODEBOOKS, strict=True)):
        _check_codebook(f"{levels} of {name}", entries.pop(levels), at == 0)
        of_codes = f"{codes} of {name}", entries[codes], state[codes], torch.uint8
        state[codes] = _state_dict.fitted_tensor(*of_codes)
        if isinstance(saved := entries.pop(scales), Tensor) and saved.shape != (groups,):
            raise ValueError(
                f"The saved {scales} of {name} must have {groups} scales, one for each "
                f"{ADAM_8BIT.group_size} elements, not {tuple(saved.shape)}. bitsandbytes has used "
                "that size since 0.44."
            )
        column = state["absmax"][:, at]
        column.copy_(_state_dict.fitted_tensor(f"{scales} of {name}", saved, column, torch.float32))
    return entries | state | {"step": _state_dict.fitted_count(name, entries["step"])}
