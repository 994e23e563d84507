"""Lets a copy or a pickle of one of DeepSpeed's optimizers go on stepping.

torch copies only an optimizer's state, groups and defaults. DeepSpeed's classes also need their op,
which cannot be copied, and the options that they keep as attributes.
"""

import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from opkiln.deepspeed._hook.serving import ServedOp

# Each class has only some of these.
_KEPT = (
    "adam_w_mode",
    "cpu_vendor",
    "eps_mode",
    "fp32_optimizer_states",
    "overlap_step",
    "set_grad_none",
    "_dummy_overflow_buf",
)
# An older pickle lacks this key and the options. It gets no op, as its rule would be a guess.
_MARK = "needs_its_op"


def _new_id(kind: Any) -> int:
    """A copy has an id of its own, because deleting an optimizer destroys its id."""
    number: int = kind.optimizer_id
    kind.optimizer_id += 1
    return number


def _cpu_adam(optimizer: Any, module: Any) -> None:
    options, op = optimizer.defaults, module.CPUAdamBuilder().load()
    optimizer.opt_id, optimizer.ds_opt_adam = _new_id(module.DeepSpeedCPUAdam), op
    numbers = options["lr"], *options["betas"], options["eps"], options["weight_decay"]
    op.create_adam(optimizer.opt_id, *numbers, optimizer.adam_w_mode, False)
    if hasattr(optimizer, "overlap_step"):  # ZenFlow's subclass chooses a step for each instance.
        name = "_parallel_step" if optimizer.overlap_step else "_sequential_step"
        if hasattr(optimizer, name):
            optimizer.step = getattr(optimizer, name)


def _cpu_adagrad(optimizer: Any, module: Any) -> None:
    options, op = optimizer.defaults, module.CPUAdagradBuilder().load()
    optimizer.opt_id, optimizer.ds_opt_adagrad = _new_id(module.DeepSpeedCPUAdagrad), op
    numbers = options["lr"], options["eps"], options["weight_decay"]
    op.create_adagrad(optimizer.opt_id, *numbers, False)


def _cpu_lion(optimizer: Any, module: Any) -> None:
    options, op = optimizer.defaults, module.CPULionBuilder().load()
    optimizer.opt_id, optimizer.ds_opt_lion = _new_id(module.DeepSpeedCPULion), op
    numbers = options["lr"], *options["betas"], options["weight_decay"]
    op.create_lion(optimizer.opt_id, *numbers, False)


def _fused_adam(optimizer: Any, module: Any) -> None:
    optimizer.multi_tensor_adam = module.FusedAdamBuilder().load().multi_tensor_adam


def _fused_lamb(optimizer: Any, module: Any) -> None:
    optimizer.fused_lamb_cuda, optimizer.lamb_coeffs = module.FusedLambBuilder().load(), []


def _fused_lion(optimizer: Any, module: Any) -> None:
    optimizer.multi_tensor_lion = module.FusedLionBuilder().load().multi_tensor_lion


def _patch_class(kind: Any, op_attribute: str, load_op: Callable[[Any, ModuleType], None]) -> None:
    import torch

    get_state, set_state = kind.__getstate__, kind.__setstate__

    def __getstate__(optimizer: Any) -> dict[str, Any]:
        state: dict[str, Any] = get_state(optimizer)
        attributes = vars(optimizer)
        op = attributes.get(op_attribute)
        # Reflow's subclasses hold another op under the same name, and step only within an engine.
        if not isinstance(op, ServedOp | FunctionType) or op.__name__.startswith("reflow"):
            return state
        kept = {name: attributes[name] for name in _KEPT if name in attributes}
        return state | kept | {_MARK: True}

    def __setstate__(optimizer: Any, state: dict[str, Any]) -> None:
        set_state(optimizer, state)
        if vars(optimizer).pop(_MARK, False):
            load_op(optimizer, sys.modules[kind.__module__])

    # Traced, these would take a ServedOp for a plain module, and lose the copy's attributes.
    kind.__getstate__ = torch._disable_dynamo(__getstate__)
    kind.__setstate__ = torch._disable_dynamo(__setstate__)


def patch(ops: Any) -> None:
    _patch_class(ops.adam.DeepSpeedCPUAdam, "ds_opt_adam", _cpu_adam)
    _patch_class(ops.adagrad.DeepSpeedCPUAdagrad, "ds_opt_adagrad", _cpu_adagrad)
    _patch_class(ops.lion.DeepSpeedCPULion, "ds_opt_lion", _cpu_lion)
    _patch_class(ops.adam.FusedAdam, "multi_tensor_adam", _fused_adam)
    _patch_class(ops.lamb.FusedLamb, "fused_lamb_cuda", _fused_lamb)
    _patch_class(ops.lion.FusedLion, "multi_tensor_lion", _fused_lion)
