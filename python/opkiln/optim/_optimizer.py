"""The step that opkiln's optimizers share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opkiln import _native
from opkiln._core import tensor_reader
from opkiln._multi_tensor.errors import StepCountError
from opkiln._multi_tensor.run import run_updates
from opkiln._multi_tensor.update import PARAM, Rule, StepOptions, Update
from opkiln.optim import _options, _shards, _state, _state_dict
from opkiln.optim._options import Extras, Group


class FusedOptimizer(torch.optim.Optimizer):
    """Goes first among an optimizer's bases. Its constructor ends by calling `_add_extras`."""

    # GradScaler then sets `grad_scale` and `found_inf` for the step, and does not wait for the GPU.
    _step_supports_amp_scaling = True

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _rule_options(self, group: Group) -> bytes:
        """Checks the group's hyperparameters, and packs them."""
        raise NotImplementedError

    def _initial_state(self, group: Group) -> float:
        return 0.0

    def _check_saved_rule(self, groups: Sequence[Group]) -> None:
        """Raises if this class would step otherwise than the optimizer that saved these groups."""

    def _add_extras(self, extras: Extras) -> None:
        self.defaults.update(extras._asdict())
        for group in self.param_groups:
            group.update(self.defaults | group)
        self._check_groups(self.param_groups)
        if self.defaults.get("fused") is False:  # Lightning will not clip for one that unscales.
            self._step_supports_amp_scaling = False

    def _check_groups(self, groups: Sequence[Group]) -> None:
        for group in groups:
            _options.normalize(group)
            self._rule_options(group)
        if _options.max_grad_norm(groups) or self._rule(groups[0]).measuring_kernel:
            _shards.refuse_flattened(type(self).__name__, groups)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        is_constructed = self.defaults.keys() >= set(Extras._fields)
        if not is_constructed:
            return
        try:
            self._check_groups(self.param_groups[:1] + self.param_groups[-1:])
        except Exception:
            self.param_groups.pop()
            raise

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """As torch's, with each group's `state_dtype` by name."""
        with self.register_state_dict_post_hook(_state_dict.name_dtypes, prepend=True):
            return super().state_dict()

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what `state_dict` returned, here or from torch's optimizer of the same rule.

        Options that it lacks keep their present values, and state is not cast as torch casts it.
        If it does not fit, this raises ValueError and changes nothing.
        """
        state: dict[Any, Any] = {}

        def withhold_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups = _state_dict.fitted_groups(saved, self.param_groups, self.defaults)
            self._check_groups(groups)
            self._check_saved_rule(groups)
            keys = [self._rule(group).state for group in groups]
            state.update(_state_dict.fitted_state(saved, groups, keys))
            for group, each in zip(groups, saved["param_groups"], strict=True):
                group["params"] = each["params"]
            return {"state": {}, "param_groups": groups}

        # torch would cast the state. Innermost among the hooks, these let the user's see it all.
        with (
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(state), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, without waiting for the GPU.

        Args:
            closure: Evaluates the model again, and returns the loss, which this returns too.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._try_step():
            return loss

        # A first step, or the first after loading a state dict.
        wanted = [
            _state.Wanted(group, self._rule(group).state, self._initial_state(group))
            for group in self.param_groups
        ]
        with _state.completed(self.state, wanted):
            if not self._try_step():
                raise TypeError("The optimizer's state must be a dict for each parameter.")
        return loss

    def _try_step(self) -> bool:
        """Returns False, having changed nothing, if some state is missing or misplaced."""
        walker = _native.StateWalker(tensor_reader.READER, self.state)
        updates: list[Update] = []
        wrappers: list[list[torch.Tensor]] = []
        for group in self.param_groups:
            _options.normalize(group)
        max_grad_norm = _options.max_grad_norm(self.param_groups)
        for index, group in enumerate(self.param_groups):
            columns = walker.columns(list(group["params"]), [*self._rule(group).state, "step"])
            if columns is None:
                return False
            if not columns[PARAM]:
                continue
            update = self._update(index, columns, max_grad_norm)
            if _shards.has_dtensors(columns[PARAM]):
                updates += _shards.local_updates(update)
                wrappers.append(columns[PARAM])
            else:
                updates.append(update)
        try:
            run_updates(updates)
        except StepCountError:
            return False
        if wrappers:
            tensor_reader.mark_written(wrappers)
        return True

    def _update(
        self, group_index: int, columns: list[list[torch.Tensor]], max_grad_norm: float | None
    ) -> Update:
        """`columns` holds parameters, gradients, the rule's state, and step counts."""
        group = self.param_groups[group_index]
        step = StepOptions(
            group["lr"],
            grad_factor=-1.0 if group.get("maximize") else 1.0,
            grad_scale=getattr(self, "grad_scale", None),
            skip=getattr(self, "found_inf", None),
            max_grad_norm=max_grad_norm,
            rounding_seed=_options.rounding_seed(group, group_index),
        )
        origins = None
        if step.rounding_seed is not None and len(columns[PARAM]) < len(group["params"]):
            origins = [(position, 0) for position in _with_gradients(group)]
        name_parameter = functools.partial(_name_row, group_index, group)
        options = self._rule_options(group)
        return Update(
            self._rule(group), options, step, columns[:-1], columns[-1], name_parameter, origins
        )


def _with_gradients(group: Group) -> list[int]:
    return [index for index, param in enumerate(group["params"]) if param.grad is not None]


def _name_row(group_index: int, group: Group, row: int) -> str:
    return _state.name_parameter(group_index, _with_gradients(group)[row])
