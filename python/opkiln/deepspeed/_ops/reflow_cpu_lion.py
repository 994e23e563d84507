"""DeepSpeed's `reflow_cpu_lion` op: Lion in the two passes that `_reflow` describes."""

from torch import Tensor

from opkiln._multi_tensor import rules
from opkiln.deepspeed._ops import _optimizer_args
from opkiln.deepspeed._ops._reflow import passes
from opkiln.deepspeed._ops._reflow.ready_work import ReadyWork

__all__ = [
    "ReadyWork",
    "reflow_create_lion",
    "reflow_destroy_lion",
    "reflow_lion_memory_fence",
    "reflow_lion_update_params_halfgrad",
    "reflow_lion_update_state_halfgrad",
]

_optimizers = _optimizer_args.ById[passes.Optimizer]("reflow_create_lion")


def _hyperparameters(
    lr: float, beta1: float, beta2: float, weight_decay: float
) -> passes.Hyperparameters:
    options = _optimizer_args.cpu_lion_options(beta1, beta2, weight_decay)
    return passes.Hyperparameters(options, float(lr))


def reflow_create_lion(
    optimizer_id: int,
    alpha: float = 1e-3,
    betta1: float = 0.9,
    betta2: float = 0.999,
    weight_decay: float = 0,
    should_log: bool = False,
    num_threads: int = -1,
) -> int:
    values = _hyperparameters(alpha, betta1, betta2, weight_decay)
    _optimizers[optimizer_id] = passes.Optimizer(rules.LION, values, num_threads)
    return 0


def reflow_destroy_lion(optimizer_id: int) -> int:
    _optimizers.pop(optimizer_id, None)
    return 0


def reflow_lion_update_params_halfgrad(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    params_fp32: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    half_params: Tensor,
    combined_scale: float,
    skip_increment_step: bool = False,
    ready_work: ReadyWork | None = None,
    destination_offset: int = 0,
) -> int:
    """The preview. As in DeepSpeed's op, `skip_increment_step` has no effect on it."""
    _optimizers[optimizer_id].preview(
        _hyperparameters(lr, beta1, beta2, weight_decay),
        *(params_fp32, grads, exp_avg),
        half_params=half_params,
        combined_scale=combined_scale,
        ready_work=ready_work,
        destination_offset=destination_offset,
    )
    return 0


def reflow_lion_update_state_halfgrad(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    params_fp32: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    combined_scale: float,
    skip_increment_step: bool = False,
) -> int:
    """The commit. With `skip_increment_step`, the last one's hyperparameters hold."""
    values = None if skip_increment_step else _hyperparameters(lr, beta1, beta2, weight_decay)
    _optimizers[optimizer_id].commit(
        values, params_fp32, grads, exp_avg, combined_scale=combined_scale
    )
    return 0


def reflow_lion_memory_fence() -> None:
    """Has nothing to do, because each kernel fences its own stores."""
