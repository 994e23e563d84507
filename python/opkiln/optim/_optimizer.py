"""The step that opkiln's optimizers share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from opkiln import _native
from opkiln._core import tensor_reader
from opkiln._multi_tensor.errors import StepCountError
from opkiln._multi_tensor.run import run_updates
from opkiln._multi_tensor.update import PARAM, Rule, StepOptions, Update
from opkiln.optim import _options, _shards, _state, _state_dict
from opkiln.optim._options import Extras, Group


class Part(NamedTuple):
    """The parameters of one group that one rule updates."""

    rule: Rule
    params: list[torch.Tensor]
    positions: Sequence[int]  # In the group.

    def with_gradients(self) -> list[int]:
        pairs = zip(self.positions, self.params, strict=True)
        return [position for position, param in pairs if param.grad is not None]


class FusedOptimizer(torch.optim.Optimizer):
    """The base of every optimizer. List it first, and end the constructor with `_add_extras`."""

    # With this flag, GradScaler sets `grad_scale` and `found_inf` and does not wait for the GPU.
    _step_supports_amp_scaling = True
    _has_state_like_parameters = True

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _rule_options(self, group: Group) -> bytes:
        """Checks the group's hyperparameters, and packs them."""
        raise NotImplementedError

    def _initial_state(self, group: Group) -> float:
        return 0.0

    def _new_state(self, group: Group, param: torch.Tensor, dtype: torch.dtype) -> dict[str, Any]:
        value = self._initial_state(group)
        return {key: torch.full_like(param, value, dtype=dtype) for key in self._rule(group).state}

    def _loaded_state(
        self, name: str, saved: Mapping[str, Any], param: torch.Tensor, group: Group, is_ours: bool
    ) -> dict[str, Any]:
        keys = self._rule(group).state
        return _state_dict.fitted_entries(name, saved, param, group, keys, is_ours)

    def _parts(self, group: Group) -> list[Part]:
        """Divides the group's parameters among the rules that update them."""
        return [Part(self._rule(group), list(group["params"]), range(len(group["params"])))]

    def _check_saved_rule(self, groups: Sequence[Group]) -> None:
        """Raises if this class would step otherwise than the optimizer that saved these groups."""

    def _add_extras(self, extras: Extras) -> None:
        self.defaults.update(extras._asdict())
        for group in self.param_groups:
            group.update(self.defaults | group)
        self._check_groups(self.param_groups)
        self._choose_unscaling()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._choose_unscaling()

    def _choose_unscaling(self) -> None:
        """Lightning refuses to clip for an optimizer that unscales, so `fused=False` opts out."""
        if self.defaults.get("fused") is False:
            self._step_supports_amp_scaling = False

    def _check_groups(self, groups: Sequence[Group]) -> None:
        for group in groups:
            _options.normalize(group)
            self._rule_options(group)
        if _options.max_grad_norm(groups) or self._rule(groups[0]).measuring_kernel:
            _shards.refuse_flattened(type(self).__name__, groups)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group of parameters. If the group is refused, the optimizer is unchanged.

        Args:
            param_group: A dict with the tensors under `"params"`, and any of the constructor's
                options. Options that it lacks take the constructor's values.

        Raises:
            TypeError: `param_group` is not a dict, or a parameter is not a tensor.
            ValueError: A parameter is in another group already, `max_grad_norm` differs from the
                other groups' or is negative, `differentiable` is true, LAMB's `min_coeff` exceeds
                its `max_coeff`, or `betas`, `state_dtype` or `seed` is invalid.
        """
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
        """Returns the optimizer's state and options, in torch's format.

        Returns:
            A dict of `"state"` and `"param_groups"`. The tensors are the optimizer's own, not
            copies, and after a step each `step` count is a float32 scalar on its parameter's
            device. Each group's `state_dtype` is saved by name: `"float32"`, `"bfloat16"` or None.
            NumPy's numbers are saved as Python's, so that `torch.load` can read them safely.
        """
        with self.register_state_dict_post_hook(_state_dict.make_plain, prepend=True):
            return super().state_dict()

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads state and options. If they do not fit, nothing changes.

        Saved options replace the present ones, and options that were not saved keep their values.
        State moves to its parameter's device. State that opkiln saved keeps its dtype, if that can
        go with the parameter's. Any other takes the group's `state_dtype`.

        Args:
            state_dict: What `state_dict` returned, on an optimizer of the same rule from opkiln,
                torch or DeepSpeed.

        Raises:
            TypeError: `state_dict` is not a dict, or the groups ask for bfloat16 state beside a
                float16 parameter.
            ValueError: The dict is from another rule, its groups have other numbers of parameters,
                a saved tensor has another shape or sharding than its parameter, or a saved option
                is invalid.
        """
        if not isinstance(state_dict, Mapping):
            kind = type(state_dict).__name__
            raise TypeError(f"state_dict must be a dict, as state_dict() returns, not {kind}.")
        state: dict[Any, Any] = {}

        def withhold_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups = _state_dict.fitted_groups(saved, self.param_groups, self.defaults)
            self._check_groups(groups)
            self._check_saved_rule(groups)
            state.update(_state_dict.fitted_state(saved, groups, self._loaded_state))
            for group, each in zip(groups, saved["param_groups"], strict=True):
                group["params"] = each["params"]
            return {"state": {}, "param_groups": groups}

        # torch would cast the state, so two hooks carry it past torch's loader. They are the
        # innermost hooks, so the user's own still see the whole state.
        with (
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(state), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates, in place, every parameter that has a gradient.

        A GPU's work is queued on its current stream, and the call does not wait for it. CPU
        parameters are updated before the call returns, on `torch.get_num_threads()` threads; their
        update waits for a GPU only if it needs a number from there, such as the gradients' norm.
        Gradients are never written. A `TypeError` or `ValueError` comes before any parameter or
        state has changed.

        Args:
            closure: A function that evaluates the model again and returns the loss, or None. It is
                called first, with gradients enabled.

        Returns:
            What `closure` returned, or None without one.

        Raises:
            TypeError: A parameter, gradient or state tensor is sparse or has an unsupported dtype,
                or a float16 parameter has `stochastic_rounding` or bfloat16 state.
            ValueError: A gradient or state tensor has another shape or device than its parameter,
                tensors that are written share memory, an option has become invalid, or a graph
                capture mixes CPU parameters with GPU ones.
            RuntimeError: The wheel has no code for a parameter's GPU, or the driver fails.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._try_step():
            return loss

        # State is missing or misplaced at a first step, and at the first after a load.
        wanted = [
            _state.Wanted(group, self._rule(group).state, self._new_state)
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
        parts = [(at, part) for at, it in enumerate(self.param_groups) for part in self._parts(it)]
        for index, part in parts:
            columns = walker.columns(part.params, [*part.rule.state, "step"])
            if columns is None:
                return False
            if not columns[PARAM]:
                continue
            update = self._update(index, part, columns, max_grad_norm)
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
        self,
        group_index: int,
        part: Part,
        columns: list[list[torch.Tensor]],
        max_grad_norm: float | None,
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
            origins = [(position, 0) for position in part.with_gradients()]
        name_parameter = _row_namer(group_index, part)
        options = self._rule_options(group)
        return Update(part.rule, options, step, columns[:-1], columns[-1], name_parameter, origins)


def _row_namer(group_index: int, part: Part) -> Callable[[int], str]:
    """A step may name no row or every row, so the group is searched once, at the first name."""
    positions: list[int] = []

    def name(row: int) -> str:
        if not positions:
            positions.extend(part.with_gradients())
        return _state.name_parameter(group_index, positions[row])

    return name
