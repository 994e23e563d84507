"""The preview and the commit of any rule, on the cores of the calling thread."""

import os
from typing import NamedTuple

import torch

from opkiln import _native
from opkiln._core import scalars
from opkiln._core.dtypes import HALVES
from opkiln._multi_tensor import errors, rules
from opkiln._multi_tensor.run import run_updates
from opkiln._multi_tensor.update import Rule, StepOptions, Update
from opkiln.deepspeed._ops._optimizer_args import the_parameter
from opkiln.deepspeed._ops._reflow import huge_pages
from opkiln.deepspeed._ops._reflow.ready_work import ReadyWork


class Hyperparameters(NamedTuple):
    options: bytes  # The rule's own, packed by `rules`.
    lr: float
    step: int = 1


def _threads(limit: int) -> int:
    """Reflow gives each worker its cores through its affinity. A limit below 1 means them all."""
    cores = len(os.sched_getaffinity(0))
    return min(limit, cores) if limit > 0 else cores


def _check_dtype(name: str, tensor: torch.Tensor, *dtypes: torch.dtype) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}.")


def _flat_columns(rule: Rule, tensors: dict[str, torch.Tensor]) -> list[list[torch.Tensor]]:
    """DeepSpeed's op pairs elements in row-major order, whatever the shapes."""
    first_name = next(iter(tensors))
    size, columns = tensors[first_name].numel(), []
    for column, (name, tensor) in enumerate(tensors.items()):
        if not tensor.is_cpu:
            raise ValueError(
                f"{name} must be on the CPU, but is on {tensor.device}; move it there."
            )
        if tensor.numel() != size:
            raise ValueError(
                f"{name} must have {size} elements, like {first_name}, not {tensor.numel()}."
            )
        if tensor.layout != torch.strided or not tensor.is_contiguous() or errors.is_lazy(tensor):
            errors.check_tensor(name, tensor, written=rule.writes(column))
            if rule.writes(column):
                raise ValueError(f"{name} is written in place, and must be contiguous; clone it.")
            tensor = tensor.new_empty(tensor.shape).copy_(tensor.detach())
        columns.append([tensor if tensor.dim() == 1 else tensor.view(-1)])
    return columns


def _update(
    rule: Rule, options: bytes, step: StepOptions, tensors: dict[str, torch.Tensor]
) -> Update:
    columns = _flat_columns(rule, tensors)
    return Update(rule, options, step, columns, None, the_parameter, host_only=True)


def _run_now(update: Update, threads: int) -> None:
    backlog = _native.Backlog()
    run_updates([update._replace(backlog=backlog)])
    backlog.run(threads)


def _step_options(values: Hyperparameters, combined_scale: float, maximize: bool) -> StepOptions:
    scale = rules.as_float("combined_scale", combined_scale)
    if scale == 0:
        raise ValueError("combined_scale divides the gradients, and cannot be 0.")
    return StepOptions(values.lr, values.step, (-1 if maximize else 1) / scale)


class Optimizer:
    """What an optimizer's id stands for. Any number of threads may use it at once."""

    def __init__(self, rule: Rule, values: Hyperparameters, num_threads: int) -> None:
        self._preview, self._commit = rules.in_two_passes(rule)
        self._thread_limit = scalars.integer("num_threads", num_threads)
        self._last_committed = values

    def _named(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        named = dict(zip(("params_fp32", "grads", *self._commit.state), tensors, strict=True))
        for name, tensor in named.items():
            _check_dtype(name, tensor, *(HALVES if name == "grads" else [torch.float32]))
        return named

    def preview(
        self,
        values: Hyperparameters,
        *tensors: torch.Tensor,
        half_params: torch.Tensor,
        combined_scale: float,
        maximize: bool = False,
        ready_work: ReadyWork | None,
        destination_offset: int,
    ) -> None:
        """`tensors` are the master weights, the gradient and the state."""
        named = self._named(*tensors) | {"half_params": half_params}
        _check_dtype("half_params", half_params, named["grads"].dtype)
        step = _step_options(values, combined_scale, maximize)
        update = _update(self._preview, values.options, step, named)
        if ready_work is None:
            _run_now(update, _threads(self._thread_limit))
        else:
            ready_work.add(update, destination_offset, _threads(self._thread_limit))

    def commit(
        self,
        values: Hyperparameters | None,
        *tensors: torch.Tensor,
        combined_scale: float,
        maximize: bool = False,
    ) -> None:
        """Without `values`, it takes those of the last commit."""
        values = values or self._last_committed
        step = _step_options(values, combined_scale, maximize)
        update = _update(self._commit, values.options, step, self._named(*tensors))
        _run_now(update, _threads(self._thread_limit))
        self._last_committed = values
        # The previews' output is covered too, as it takes turns with the gradient's buffer.
        for (tensor,) in update.columns:
            huge_pages.request(tensor)


def accumulate(dst: torch.Tensor, src: torch.Tensor) -> None:
    _check_dtype("dst", dst, *HALVES)
    _check_dtype("src", src, dst.dtype)
    update = _update(rules.ACCUMULATE, rules.NO_OPTIONS, StepOptions(0), {"dst": dst, "src": src})
    _run_now(update, _threads(torch.get_num_threads()))
