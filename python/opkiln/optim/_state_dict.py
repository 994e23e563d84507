"""The saved form of an optimizer. Loading checks and converts it, without touching either."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opkiln.optim import _options, _shards, _state
from opkiln.optim._options import Group

# Each rule has a different set of these, even where it names its state like another.
_TELLING_OPTIONS = {"betas", "eps", "initial_accumulator_value", "max_coeff"}

# torch.distributed.checkpoint loads a torch.dtype as None, so one is saved by name.
_DTYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16"}


def name_dtypes(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for group in saved["param_groups"]:
        group["state_dtype"] = _DTYPE_NAMES.get(group["state_dtype"])


def fitted_groups(
    saved: Mapping[str, Any], groups: Sequence[Group], defaults: Group
) -> list[Group]:
    """Returns the saved groups, with the present parameters and any options that they lack."""
    if not (isinstance(saved.get("state"), Mapping) and "param_groups" in saved):
        raise ValueError(f"An optimizer's state dict has state and param_groups, not {[*saved]}.")
    sizes, saved_sizes = (
        [len(g["params"]) for g in each] for each in (groups, saved["param_groups"])
    )
    if sizes != saved_sizes:
        raise ValueError(
            f"The state dict's groups have {saved_sizes} parameters, and the optimizer's {sizes}."
        )
    fitted = []
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        if differing := _TELLING_OPTIONS & (group.keys() ^ saved_group.keys()):
            raise ValueError(
                "The state dict is from another kind of optimizer: only one of the two has "
                f"{', '.join(sorted(differing))}."
            )
        present = {key: group[key] for key in defaults if key in group}
        fitted.append(present | dict(saved_group) | {"params": group["params"]})
        for dtype, name in _DTYPE_NAMES.items():
            if fitted[-1]["state_dtype"] == name:
                fitted[-1]["state_dtype"] = dtype
    return fitted


def _fitted_count(name: str, count: object) -> torch.Tensor:
    """The next step moves it to its parameter's device, if it is not there."""
    if isinstance(count, int | float):
        count = torch.tensor(count, dtype=torch.float32, device="cpu")
    if not (
        isinstance(count, torch.Tensor) and count.numel() == 1 and 0 <= count.item() < math.inf
    ):
        raise ValueError(f"The saved step of {name} must be a count, not {count!r}.")
    return count.detach().clone()


def _fitted_tensor(
    name: str, value: object, param: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        kind = getattr(value, "dtype", type(value).__name__)
        raise ValueError(f"The saved {name} must be a tensor of floats, not {kind}.")
    if value.shape != param.shape:
        raise ValueError(
            f"The saved {name} has the shape {tuple(value.shape)}, and its parameter "
            f"{tuple(param.shape)}; is it from another model?"
        )
    if value.layout != torch.strided or value.is_meta:
        raise ValueError(f"The saved {name} must be dense, and hold its values.")
    if not _shards.is_spread_like(value, param):
        raise ValueError(
            f"The saved {name} is not spread over the ranks as its parameter is; load it with "
            "torch.distributed.checkpoint."
        )
    if (value.dtype, value.device, value.stride()) == (dtype, param.device, param.stride()):
        return value
    return torch.empty_like(param, dtype=dtype).copy_(value.detach())


def fitted_state(
    saved: Mapping[str, Any], groups: Sequence[Group], keys_by_group: Sequence[Sequence[str]]
) -> dict[Any, Any]:
    """Returns the state by parameter, each tensor with its device, layout and dtype."""
    others, fitted = dict(saved["state"]), {}
    for group_index, (group, keys) in enumerate(zip(groups, keys_by_group, strict=True)):
        identifiers = saved["param_groups"][group_index]["params"]
        for index, (identifier, param) in enumerate(zip(identifiers, group["params"], strict=True)):
            if not (entries := others.pop(identifier, None)):
                continue
            name = _state.name_parameter(group_index, index)
            _state.check_keys(name, entries, keys)
            dtype = _options.state_dtype(group, name, param)
            fitted[param] = (
                dict(entries)
                | {"step": _fitted_count(name, entries["step"])}
                | {
                    key: _fitted_tensor(f"{key} of {name}", entries[key], param, dtype)
                    for key in keys
                }
            )
    if strays := [key for key in others if isinstance(key, int)]:
        raise ValueError(f"The state dict has state for parameters {strays}, which no group lists.")
    return fitted | others
