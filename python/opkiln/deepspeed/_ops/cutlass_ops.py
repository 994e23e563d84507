"""DeepSpeed's `cutlass_ops`: the grouped GEMM of FastGen's mixture of experts."""

from typing import NoReturn

import torch

from opkiln._core.dtypes import HALVES
from opkiln._core.plan import Plan
from opkiln._core.planning import planned_with_keywords
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops import _activation_types, _buffers
from opkiln.ops._grouped_gemm import grouped_gemm

__all__ = ["mixed_gemm", "mixed_moe_gemm", "moe_gemm"]


@planned_with_keywords
def moe_gemm(
    plan: Plan,
    output: TensorSpec,
    hidden_states: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec | None,
    total_rows_before_expert: TensorSpec,
    activation_raw: int,
) -> None:
    """Multiplies each expert's rows by its weights, adds its bias and applies the activation.

    Despite its name, `total_rows_before_expert` holds the row after each expert's last.
    """
    function = _activation_types.function("activation_raw", activation_raw, _activation_types.PLAIN)
    _buffers.check("hidden_states", hidden_states, HALVES, rows=None, inputs=None)
    (rows, inputs), alike = hidden_states.shape, [hidden_states.dtype]
    _buffers.check("weight", weight, alike, experts=None, inputs=inputs, outputs=None)
    experts, _, outputs = weight.shape
    _buffers.check("output", output, alike, rows=rows, outputs=outputs)
    if bias is not None:
        _buffers.check("bias", bias, alike, experts=experts, outputs=outputs)
    ends = total_rows_before_expert
    _buffers.check("total_rows_before_expert", ends, [torch.int64], experts=experts)
    plan.lead_with(hidden_states)
    operands = hidden_states, weight, bias, ends
    with _buffers.writing(plan, operands, output=output) as (written,):
        grouped_gemm(plan, *operands, function, written)


def _refuse(name: str) -> NoReturn:
    raise NotImplementedError(
        f"opkiln does not serve {name}, whose integer weights are in a layout that nothing in "
        "DeepSpeed makes. Use 16-bit weights, or quantization_mode='wf6af16'."
    )


def mixed_gemm(*arguments: object, **keywords: object) -> NoReturn:
    _refuse("mixed_gemm")


def mixed_moe_gemm(*arguments: object, **keywords: object) -> NoReturn:
    _refuse("mixed_moe_gemm")
