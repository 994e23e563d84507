"""The saved form of an optimizer. Loading checks and converts it, without touching either."""

import math
import numbers
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from opkiln._core.dtypes import DTYPES
from opkiln._multi_tensor import errors, rules, variants
from opkiln.optim import _options, _shards, _state
from opkiln.optim._options import Group

# Each rule has a different subset of these options, even where its state is named like another's.
_IDENTIFYING_OPTIONS = {"betas", "eps", "initial_accumulator_value", "max_coeff", "momentum_decay"}
_NUMBERS = ("lr", "eps", "weight_decay", "lr_decay", "min_coeff", "max_coeff")


def _without_numpy(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    is_numpy = type(value).__module__ == "numpy" and hasattr(value, "tolist")
    return value.tolist() if is_numpy else value


def make_plain(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Gives the saved options types that `torch.load` and other checkpointers can read back."""
    for group in saved["param_groups"]:
        group.update({key: _without_numpy(value) for key, value in group.items()})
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
        if math.isnan(rules.as_float(f"The saved {name}", fitted[name])):
            raise ValueError(f"The saved {name} must be a number, not {fitted[name]!r}.")
    if not _is_ours(saved):  # FusedLamb saves a zero under this name.
        fitted["max_grad_norm"] = saved.get("max_grad_norm") or group["max_grad_norm"]
    return fitted | {"params": group["params"]}


def _lists_parameters(saved_group: object) -> bool:
    keys = saved_group.get("params") if isinstance(saved_group, Mapping) else None
    return isinstance(keys, Collection) and all(isinstance(key, Hashable) for key in keys)


def _check_outline(saved: Mapping[str, Any]) -> None:
    if not saved.keys() >= {"state", "param_groups"}:
        raise ValueError(f"An optimizer's state dict has state and param_groups, not {[*saved]}.")
    for key, kind, word in (("state", Mapping, "dict"), ("param_groups", Sequence, "list")):
        if not isinstance(saved[key], kind):
            raise ValueError(f"The saved {key} must be a {word}, not {type(saved[key]).__name__}.")
    for index, group in enumerate(saved["param_groups"]):
        if not _lists_parameters(group):
            raise ValueError(
                f"The saved param_groups[{index}] must be a dict that lists the keys of its "
                'parameters under "params".'
            )


def fitted_groups(
    saved: Mapping[str, Any], groups: Sequence[Group], defaults: Group
) -> list[Group]:
    """Returns the saved groups, with the present parameters and any options that they lack."""
    _check_outline(saved)
    sizes, saved_sizes = (
        [len(g["params"]) for g in each] for each in (groups, saved["param_groups"])
    )
    if sizes != saved_sizes:
        raise ValueError(
            f"The state dict's groups have {saved_sizes} parameters, and the optimizer's {sizes}."
        )
    pairs = zip(saved["param_groups"], groups, strict=True)
    return [_fitted_group(saved_group, group, defaults) for saved_group, group in pairs]


def fitted_count(name: str, count: object) -> torch.Tensor:
    """Returns a copy of a saved step count, which the next step moves to its parameter's device."""
    if isinstance(count, numbers.Real):
        count = torch.tensor(float(count), dtype=torch.float32, device="cpu")
    if not (
        isinstance(count, torch.Tensor) and count.numel() == 1 and 0 <= count.item() < math.inf
    ):
        raise ValueError(f"The saved step of {name} must be a count, not {count!r}.")
    return count.detach().clone()


def fitted_tensor(
    name: str, value: object, param: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    wanted = "floats" if dtype.is_floating_point else dtype
    if not isinstance(value, torch.Tensor) or not (
        value.is_floating_point() if dtype.is_floating_point else value.dtype == dtype
    ):
        kind = getattr(value, "dtype", type(value).__name__)
        raise ValueError(f"The saved {name} must be a tensor of {wanted}, not {kind}.")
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
    fits = (value.dtype, value.device, value.stride()) == (dtype, param.device, param.stride())
    if fits and not errors.is_lazy(value):
        return value
    # On the CPU, torch's copy between float32 and float16 overlooks a lazy negation.
    return torch.empty_like(param, dtype=dtype).copy_(value.detach().resolve_neg())


def _can_be_state_of(param: torch.Tensor, value: object) -> bool:
    allowed = variants.STATE_BY_PARAM.get(DTYPES.get(param.dtype, ""), ("float32",))
    return isinstance(value, torch.Tensor) and DTYPES.get(value.dtype) in allowed


def fitted_entries(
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
    if is_ours and _can_be_state_of(param, entries[keys[0]]):
        dtype = entries[keys[0]].dtype
    tensors = {key: fitted_tensor(f"{key} of {name}", entries[key], param, dtype) for key in keys}
    return {**entries, "step": fitted_count(name, entries["step"]), **tensors}


def fitted_state(
    saved: Mapping[str, Any], groups: Sequence[Group], fit: Callable[..., dict[str, Any]]
) -> dict[Any, Any]:
    """Returns the state by parameter, each tensor with its device, layout and dtype.

    `fit` takes a parameter's name, saved state, tensor and group, and whether opkiln saved them.
    """
    others = dict(saved["state"])
    fitted: dict[Any, Any] = {}
    for group_index, group in enumerate(groups):
        saved_group, of_group = saved["param_groups"][group_index], {}
        is_ours = _is_ours(saved_group)
        for index, (key, param) in enumerate(
            zip(saved_group["params"], group["params"], strict=True)
        ):
            # torch.distributed.checkpoint turns the keys into strings.
            entries = others.pop(key if key in others else str(key), None)
            name = _state.name_parameter(group_index, index)
            if not isinstance(entries, Mapping | None):
                kind = type(entries).__name__
                raise ValueError(f"The saved state of {name} must be a dict, not {kind}.")
            if entries:
                of_group[param] = fit(name, entries, param, group, is_ours)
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
