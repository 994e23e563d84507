"""DeepSpeed's `reflow_cpu_adam` op: Adam and AdamW in the two passes that `_reflow` describes."""

from torch import Tensor

from opkiln._multi_tensor import rules
from opkiln.deepspeed._ops import _optimizer_args
from opkiln.deepspeed._ops._reflow import passes
from opkiln.deepspeed._ops._reflow.ready_work import ReadyWork

__all__ = [
    "ReadyWork",
    "reflow_adam_memory_fence",
    "reflow_adam_update_params_halfgrad",
    "reflow_adam_update_state_halfgrad",
    "reflow_bf16_accumulate",
    "reflow_create_adam",
    "reflow_destroy_adam",
]

# Each id has its optimizer, and whether that is AdamW.
_optimizers = _optimizer_args.ById[tuple[passes.Optimizer, bool]]("reflow_create_adam")


def _hyperparameters(
    is_decoupled: bool,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
) -> passes.Hyperparameters:
    options = _optimizer_args.cpu_adam_options(
        is_decoupled, beta1, beta2, eps, weight_decay, bias_correction
    )
    number = _optimizer_args.step_number(step, bias_correction)
    return passes.Hyperparameters(options, float(lr), number)


def reflow_create_adam(
    optimizer_id: int,
    alpha: float = 1e-3,
    betta1: float = 0.9,
    betta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0,
    adamw_mode: bool = True,
    should_log: bool = False,
    num_threads: int = -1,
) -> int:
    is_decoupled = bool(adamw_mode)
    values = _hyperparameters(is_decoupled, 1, alpha, betta1, betta2, eps, weight_decay, False)
    _optimizers[optimizer_id] = passes.Optimizer(rules.ADAM, values, num_threads), is_decoupled
    return 0


def reflow_destroy_adam(optimizer_id: int) -> int:
    _optimizers.pop(optimizer_id, None)
    return 0


def reflow_adam_update_params_halfgrad(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    bias_correction: bool,
    params_fp32: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    half_params: Tensor,
    combined_scale: float,
    skip_increment_step: bool = False,
    maximize: bool = False,
    ready_work: ReadyWork | None = None,
    destination_offset: int = 0,
) -> int:
    """The preview. As in DeepSpeed's op, `skip_increment_step` has no effect on it."""
    optimizer, is_decoupled = _optimizers[optimizer_id]
    numbers = step, lr, beta1, beta2, epsilon, weight_decay, bias_correction
    optimizer.preview(
        _hyperparameters(is_decoupled, *numbers),
        *(params_fp32, grads, exp_avg, exp_avg_sq),
        half_params=half_params,
        combined_scale=combined_scale,
        maximize=maximize,
        ready_work=ready_work,
        destination_offset=destination_offset,
    )
    return 0


def reflow_adam_update_state_halfgrad(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    bias_correction: bool,
    params_fp32: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    combined_scale: float,
    skip_increment_step: bool = False,
    maximize: bool = False,
) -> int:
    """The commit. With `skip_increment_step`, the last one's step and hyperparameters hold."""
    optimizer, is_decoupled = _optimizers[optimizer_id]
    numbers = step, lr, beta1, beta2, epsilon, weight_decay, bias_correction
    optimizer.commit(
        None if skip_increment_step else _hyperparameters(is_decoupled, *numbers),
        *(params_fp32, grads, exp_avg, exp_avg_sq),
        combined_scale=combined_scale,
        maximize=maximize,
    )
    return 0


def reflow_bf16_accumulate(dst: Tensor, src: Tensor) -> int:
    """Adds `src` to `dst`, in float16 as well as bfloat16."""
    passes.accumulate(dst, src)
    return 0


def reflow_adam_memory_fence() -> None:
    """Has nothing to do, because each kernel fences its own stores."""
