"""The saved form of an optimizer. Loading checks and converts it, without touching either."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opkiln.optim import _options, _shards, _state
from opkiln.optim._options import Group

# Each rule has a different subset of these options, even where its state is named like another's.
_IDENTIFYING_OPTIONS = {"betas", "eps", "initial_accumulator_value", "max_coeff", "momentum_decay"}
_NUMBERS = ("lr", "eps", "weight_decay", "lr_decay", "min_coeff", "max_coeff")


def name_dtypes(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for group in saved["param_groups"]:
        group["state_dtype"] = _options.state_dtype_name(group)


def _is_ours(saved_group: Group) -> bool:
    return saved_group.keys() >= set(_options.Extras._fields)


def _fitted_group(saved: Group, group: Group, defaults: Group) -> Group:
    differing = _IDENTIFYING_OPTIONS & (group.keys() ^ saved.keys())
    if "decoupled_weight_decay" in saved and "amsgrad" not in saved:  # torch's RAdam.
        differing.add("amsgrad")
    if differing:
        raise ValueError(
            "The state dict is from another kind of optimizer: only one of the two has "
            f"{', '.join(sorted(differing))}."
        )
    fitted = {key: group[key] for key in defaults if key in group} | dict(saved)
    for name in fitted.keys() & _NUMBERS:
        if not isinstance(fitted[name], numbers.Real | torch.Tensor) or math.isnan(fitted[name]):
            raise ValueError(f"The saved {name} must be a number, not {fitted[name]!r}.")
    if not _is_ours(saved):  # FusedLamb saves a zero under this name.
        fitted["max_grad_norm"] = saved.get("max_grad_norm") or group["max_grad_norm"]
    return fitted | {"params": group["params"]}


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
    pairs = zip(saved["param_groups"], groups, strict=True)
    return [_fitted_group(saved_group, group, defaults) for saved_group, group in pairs]


def _fitted_count(name: str, count: object) -> torch.Tensor:
    """Returns a copy of a saved step count, which the next step moves to its parameter's device."""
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


def _fitted_entries(
    name: str,
    entries: Mapping[str, Any],
    param: torch.Tensor,
    group: Group,
    keys: Sequence[str],
    is_ours: bool,
) -> dict[str, Any]:
    _state.check_keys(name, dict(entries), keys)
    dtype = _options.state_dtype(group, name, param)
    # State keeps the dtype that it was made in, even if the model or the option changed later.
    if is_ours and getattr(entries[keys[0]], "dtype", None) == torch.float32:
        dtype = torch.float32
    tensors = {key: _fitted_tensor(f"{key} of {name}", entries[key], param, dtype) for key in keys}
    return {**entries, "step": _fitted_count(name, entries["step"]), **tensors}


def fitted_state(
    saved: Mapping[str, Any], groups: Sequence[Group], keys_by_group: Sequence[Sequence[str]]
) -> dict[Any, Any]:
    """Returns the state by parameter, each tensor with its device, layout and dtype."""
    others = dict(saved["state"])
    fitted: dict[Any, Any] = {}
    for group_index, (group, keys) in enumerate(zip(groups, keys_by_group, strict=True)):
        saved_group, of_group = saved["param_groups"][group_index], {}
        is_ours = _is_ours(saved_group)
        for index, (key, param) in enumerate(
            zip(saved_group["params"], group["params"], strict=True)
        ):
            # torch.distributed.checkpoint turns the keys into strings.
            if entries := others.pop(key, None) or others.pop(str(key), None):
                name = _state.name_parameter(group_index, index)
                of_group[param] = _fitted_entries(name, entries, param, group, keys, is_ours)
        if "step" in saved_group and not is_ours:  # FusedAdam counts on one parameter for them all.
            counts = [entries["step"] for entries in of_group.values()]
            largest = max(map(float, counts), default=0)
            for count in counts:
                count.fill_(largest)
        fitted |= of_group
    if strays := [
        key for key, value in others.items() if isinstance(value, Mapping) and "step" in value
    ]:
        raise ValueError(f"The state dict has state for parameters {strays}, which no group lists.")
    return fitted | others
