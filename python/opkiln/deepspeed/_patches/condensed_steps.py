"""Spares `FusedAdam.step` and `FusedLion.step` their loop over every parameter.

With thousands of small parameters that loop takes several times as long as the op, and opkiln's op,
which checks more, would be a little slower than DeepSpeed's. So DeepSpeed's step is shown only the
last parameter of each dtype, and its call of the op is widened to them all. It still counts the
steps and passes the options, and it sees the whole group whenever there is state to make.
"""

import collections
import functools
import importlib
import operator
from typing import Any

from opkiln import _requirements
from opkiln._code_objects import NoCodeError
from opkiln.deepspeed._hook import serving
from opkiln.deepspeed._patches import steps

_FEWEST_PARAMETERS = 64  # For fewer, DeepSpeed's loop is the quicker.
_MAJOR, _MINOR = _requirements.release(_requirements.TESTED_DEEPSPEED[-1])
# A later release's loop may do more for each parameter, and so is left to run.
_FIRST_UNKNOWN = _MAJOR, _MINOR + 1

TensorLists = list[list[Any]]  # As the op takes them: gradients, parameters, and then the state.


class _CondensedOptimizer:
    """Stands in for the optimizer in DeepSpeed's step, with shorter groups and a wider op."""

    def __init__(self, optimizer: Any, op_name: str, adapter: Any) -> None:
        self._optimizer, self._op, self._adapter = optimizer, getattr(optimizer, op_name), adapter
        # The key is the identity of the first state tensor of the parameter that is shown.
        self._whole_lists: dict[int, TensorLists] = {}
        self.param_groups = [self._condensed(group) or group for group in optimizer.param_groups]
        setattr(self, op_name, self._widened_op)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def _condensed(self, group: dict[str, Any]) -> dict[str, Any] | None:
        """Returns None if DeepSpeed's loop has state to make, or a gradient to refuse."""
        if len(group["params"]) < _FEWEST_PARAMETERS or "step" not in group:
            return None
        by_dtype: dict[object, TensorLists] = collections.defaultdict(lambda: [[], []])
        for param in group["params"]:
            if (grad := param.grad) is not None:
                grads, params = by_dtype[param.dtype]
                grads.append(grad)
                params.append(last := param)
        for lists in by_dtype.values():
            grads, params = lists
            states = list(map(self._optimizer.state.get, params))
            if not all(states) or any(map(operator.attrgetter("is_sparse"), grads)):
                return None
            lists += ([each[name] for each in states] for name in self._adapter.STATE)
        self._whole_lists |= {id(lists[2][-1]): lists for lists in by_dtype.values()}
        # DeepSpeed keeps the whole group's count of steps in the state of the last parameter.
        shown = sorted((lists[1][-1] for lists in by_dtype.values()), key=lambda each: each is last)
        return group | {"params": shown}

    def _widened_op(self, chunk_size: int, flag: Any, shown: TensorLists, *options: Any) -> None:
        from opkiln._multi_tensor.run import run_updates

        lists = self._whole_lists.pop(id(shown[2][0]), None)
        if lists is None:
            self._op(chunk_size, flag, shown, *options)
            return
        # Where DeepSpeed passes `.data`, autograd must not learn that the parameters were written.
        update = self._adapter.update(lists, *options)
        try:
            run_updates([update._replace(marks_parameters=shown[1][0] is lists[1][-1])])
        except NoCodeError:  # No tensor has changed, and the op falls back to DeepSpeed's build.
            self._op(chunk_size, flag, lists, *options)


def _condensing(adapter_name: str, op_name: str, own: steps.Step) -> steps.Step:
    def can_condense(optimizer: Any) -> bool:
        return (
            any(len(group["params"]) >= _FEWEST_PARAMETERS for group in optimizer.param_groups)
            and getattr(getattr(optimizer, op_name, None), "__module__", "") == adapter_name
            and serving.is_older_than(_FIRST_UNKNOWN)
        )

    def step(optimizer: Any, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not can_condense(optimizer):
            return own(optimizer, closure, *args, **kwargs)
        loss = None if closure is None else closure()  # It makes the gradients.
        own(_CondensedOptimizer(optimizer, op_name, importlib.import_module(adapter_name)))
        return loss

    return step


def patch_adam(module: Any) -> None:
    names = "opkiln.deepspeed._ops.fused_adam", "multi_tensor_adam"
    steps.wrap(module.FusedAdam, functools.partial(_condensing, *names))


def patch_lion(module: Any) -> None:
    names = "opkiln.deepspeed._ops.fused_lion", "multi_tensor_lion"
    steps.wrap(module.FusedLion, functools.partial(_condensing, *names))
