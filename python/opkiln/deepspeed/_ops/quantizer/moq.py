"""MoQ's rounding in place, which leaves values and stores no codes."""

from collections.abc import Callable

import torch
from torch import Tensor

from opkiln._core import checks, in_place
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops.quantizer import codec
from opkiln.ops import _quantize

_MAX_FAKE_BITS = 30


@planned
def _round_in_place(
    plan: Plan, vals: TensorSpec, groups: int, bits: int, has_offset: bool, stochastic: bool
) -> None:
    checks.check("vals", vals)
    if groups < 1:
        raise ValueError(f"groups must be at least 1, not {groups}.")
    if not 1 <= bits <= _MAX_FAKE_BITS:
        raise ValueError(f"bits must be from 1 to {_MAX_FAKE_BITS}, not {bits}.")
    # MoQ uses one group count for all weights, so a remainder is allowed and left unrounded.
    size = vals.numel() // groups
    with in_place.writing(plan, (vals,), vals=vals) as (written,):
        _quantize.fake_quantize(
            plan,
            written.as_strided((groups, size), (size, 1)),
            bits,
            has_offset=has_offset,
            stochastic=stochastic,
            divides_quickly=codec.has_fast_math(plan) and vals.dtype != torch.bfloat16,
        )


def fake_quantizer(*, has_offset: bool, stochastic: bool) -> Callable[..., Tensor]:
    def round_in_place(vals: Tensor, groups: int, bits: int) -> Tensor:
        """Rounds each group to 2^bits levels. The dtype suffix of the exported name is ignored."""
        _round_in_place(vals, groups, bits, has_offset, stochastic)
        return vals

    return round_in_place
