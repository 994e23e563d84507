"""DeepSpeed's `fused_lamb` op."""

import functools

import torch

from opkiln.deepspeed import _arguments
from opkiln.ops import _lamb, _multi_tensor
from opkiln.ops._update import Step, Update

__all__ = ["lamb"]

# FusedLamb calls once for every tensor, with the same numbers.
_options = functools.lru_cache(maxsize=16)(_lamb.options)


def lamb(
    p: torch.Tensor,
    p_copy: torch.Tensor,
    m: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    max_coeff: float,
    min_coeff: float,
    eps: float,
    grad_scale: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> torch.Tensor:
    """Updates one parameter, and `p_copy` unless that is empty. Returns the trust ratio."""
    if mode not in (0, 1):
        raise ValueError(f"mode must be 0 for eps inside the root or 1 for outside, not {mode}.")
    if not grad_scale:
        raise ValueError("grad_scale divides the gradient, and cannot be zero.")
    options = _options(
        (float(beta1), float(beta2)),
        float(eps),
        float(weight_decay),
        float(min_coeff),
        float(max_coeff),
        eps_inside_sqrt=mode == 0,
        bias_correction=bool(bias_correction),
    )
    common = Step(lr, _arguments.step_number(step, bias_correction), 1.0 / float(grad_scale))
    row = [[p], [g], [m], [v], [p_copy]] if p_copy.numel() else [[p], [g], [m], [v]]
    (job,) = _multi_tensor.run(
        [Update(_lamb.LAMB, options, common, row, None, _arguments.the_parameter)]
    )
    assert job.totals is not None
    return job.totals[-1:] if p.numel() else job.totals.new_ones(1)
