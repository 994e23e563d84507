"""DeepSpeed's `inference_core_ops`: norms, activations, and GEMMs with 16-bit or FP6 weights.

Each function but `preprocess_weight` writes its results to its leading arguments.
"""

import math

import torch
from torch import Tensor

from opkiln import _code_objects
from opkiln._core import checks, in_place
from opkiln._core.plan import Plan
from opkiln._core.planning import planned, planned_with_keywords
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops import _activation_types
from opkiln.ops import _activation, _fp6
from opkiln.ops._norm import normalize

__all__ = [
    "bias_activation",
    "blas_4d_matmul",
    "blas_linear",
    "create_handle",
    "cuda_wf6af16_linear",
    "gated_activation",
    "layer_norm",
    "post_layer_norm",
    "pre_layer_norm",
    "preprocess_weight",
    "rms_norm",
    "rms_pre_norm",
]


def _check_rows(input: TensorSpec) -> None:
    checks.check("input", input)
    if input.dim() == 0:
        raise ValueError("input must have at least one dimension.")


@planned_with_keywords
def bias_activation(
    plan: Plan, activation: TensorSpec, bias: TensorSpec | None, activation_type: int
) -> None:
    """Adds the bias and applies the activation, in place."""
    function = _activation_types.function(
        "activation_type", activation_type, _activation_types.PLAIN
    )
    _activation.overwrite(plan, function, activation, bias)


@planned_with_keywords
def gated_activation(
    plan: Plan, output: TensorSpec, input: TensorSpec, bias: TensorSpec | None, activation_type: int
) -> None:
    """Each even channel of `input + bias` gates the next."""
    function = _activation_types.function(
        "activation_type", activation_type, _activation_types.GATED
    )
    plan.lead_with(input)
    _check_rows(input)
    _activation.check_bias("bias", bias, input)
    if input.size(-1) % 2:
        raise ValueError(f"input must have an even number of channels, not {input.size(-1)}.")
    shape = *input.shape[:-1], input.size(-1) // 2
    checks.check("output", output)
    checks.check_shape("output", output, shape, "half as wide as input")
    with in_place.writing(plan, (input, bias), elementwise=False, output=output) as (written,):
        _activation.gate_pairs(plan, function, input, bias, written)


def _norm(
    plan: Plan,
    input: TensorSpec,
    residual: TensorSpec | None,
    gamma: TensorSpec,
    beta: TensorSpec | None,
    epsilon: float,
    is_centered: bool,
    **outputs: TensorSpec,
) -> None:
    """Computes LayerNorm if `is_centered`, and RMSNorm if not, of `input + residual`.

    The first of `outputs` receives the norm. The second, if there is one, receives the sum.
    """
    _check_rows(input)
    _activation.check_bias("gamma", gamma, input)
    _activation.check_bias("beta", beta, input)
    checks.check_shape("residual", residual, input.shape, "like input")
    for name, output in outputs.items():
        checks.check(name, output)
        checks.check_shape(name, output, input.shape, "like input")
    plan.lead_with(input)
    inputs = input, residual, gamma, beta
    with in_place.writing(plan, inputs, elementwise=True, keeps_values=False, **outputs) as written:
        normalize(plan, input.size(-1), epsilon, is_centered, *inputs, *written)


@planned_with_keywords
def layer_norm(
    plan: Plan,
    output: TensorSpec,
    input: TensorSpec,
    gamma: TensorSpec,
    beta: TensorSpec,
    epsilon: float,
) -> None:
    _norm(plan, input, None, gamma, beta, epsilon, True, output=output)


@planned_with_keywords
def post_layer_norm(
    plan: Plan,
    output: TensorSpec,
    input: TensorSpec,
    residual: TensorSpec,
    gamma: TensorSpec,
    beta: TensorSpec,
    epsilon: float,
) -> None:
    _norm(plan, input, residual, gamma, beta, epsilon, True, output=output)


@planned_with_keywords
def pre_layer_norm(
    plan: Plan,
    res_output: TensorSpec,
    norm_output: TensorSpec,
    input: TensorSpec,
    residual: TensorSpec,
    gamma: TensorSpec,
    beta: TensorSpec,
    epsilon: float,
) -> None:
    outputs = {"norm_output": norm_output, "res_output": res_output}
    _norm(plan, input, residual, gamma, beta, epsilon, True, **outputs)


@planned_with_keywords
def rms_norm(
    plan: Plan, norm_output: TensorSpec, input: TensorSpec, gamma: TensorSpec, epsilon: float
) -> None:
    _norm(plan, input, None, gamma, None, epsilon, False, norm_output=norm_output)


@planned_with_keywords
def rms_pre_norm(
    plan: Plan,
    norm_output: TensorSpec,
    res_output: TensorSpec,
    input: TensorSpec,
    residual: TensorSpec,
    gamma: TensorSpec,
    epsilon: float,
) -> None:
    outputs = {"norm_output": norm_output, "res_output": res_output}
    _norm(plan, input, residual, gamma, None, epsilon, False, **outputs)


def create_handle() -> None:
    """Does nothing, because torch owns the BLAS handles."""


@planned
def _linear(plan: Plan, input: TensorSpec, weights: TensorSpec, output: TensorSpec) -> None:
    _check_rows(input)
    checks.check("weights", weights, (input.dtype,))
    checks.check("output", output, (input.dtype,))
    is_batched_alike = weights.dim() == 2 or weights.shape[:-2] == input.shape[:-2]
    if weights.dim() < 2 or weights.size(-1) != input.size(-1) or not is_batched_alike:
        raise ValueError(
            f"weights must be [outputs, {input.size(-1)}], alone or for each of input's matrices, "
            f"not {tuple(weights.shape)}."
        )
    shape = *input.shape[:-1], weights.size(-2)
    if output.dim() > 0:  # Qwen2-MoE pads its one column to eight.
        output = output.narrow(-1, 0, shape[-1])
    checks.check_shape("output", output, shape, "that of the product")
    with in_place.writing(plan, (input, weights), elementwise=False, output=output) as (written,):
        plan.call(torch.matmul, input, weights.transpose(-2, -1), out=written)


def blas_linear(output: Tensor, input: Tensor, weights: Tensor) -> None:
    """Writes `input` times the transpose of `weights`, over any batch dimensions."""
    _linear(input, weights, output)


blas_4d_matmul = blas_linear


def preprocess_weight(weight: Tensor) -> list[Tensor]:
    """Packs a float16 matrix of FP6 values into bytes of two bits a weight, and bytes of four.

    They are the planes of `FP6Linear`'s codes, which DeepSpeed's own kernel cannot read.
    """
    checks.check("weight", weight, (torch.float16,))
    if weight.dim() != 2 or weight.numel() == 0:
        raise ValueError(f"weight must be a matrix that is not empty, not {tuple(weight.shape)}.")
    # Each has its own storage, or saving one would save both.
    return [
        planes.clone(memory_format=torch.contiguous_format).view(-1)
        for planes in _fp6.pack_values(weight).split([1, 2], dim=2)
    ]


def _planes(plan: Plan, name: str, spec: TensorSpec, count: int, *matrix: int) -> TensorSpec:
    shape = *_fp6.codes_shape(*matrix)[:2], count * _fp6.PLANE_BYTES
    checks.check(name, spec, (torch.uint8,))
    if spec.numel() != math.prod(shape):
        raise ValueError(
            f"{name} must have the {math.prod(shape)} bytes that preprocess_weight makes of M by K "
            f"weights, not {spec.numel()}."
        )
    return plan.aligned(plan.dense(spec).view(*shape))


@planned_with_keywords
def cuda_wf6af16_linear(
    plan: Plan,
    output: TensorSpec,
    hidden_states: TensorSpec,
    weights_2bit: TensorSpec,
    weights_4bit: TensorSpec,
    scales: TensorSpec,
    workspace: TensorSpec | None,
    M: int,
    N: int,
    K: int,
    split_k: int,
) -> None:
    """Multiplies N tokens by the transpose of M by K weights, which have a scale for each row.

    The kernel splits K inside each block, so it ignores `workspace` and `split_k`.
    """
    plan.lead_with(weights_2bit)
    if M < 1 or K < 1:
        raise ValueError(f"M and K must be positive, not {M} and {K}.")
    checks.check("hidden_states", hidden_states, (torch.float16, torch.bfloat16))
    checks.check_shape("hidden_states", hidden_states, (N, K), "N by K")
    checks.check("output", output, (hidden_states.dtype,))
    checks.check_shape("output", output, (N, M), "N by M")
    checks.check("scales", scales, (torch.float16, torch.float32))
    if scales.numel() != M:
        raise ValueError(f"scales must have M = {M} elements, not {scales.numel()}.")
    weights = _fp6.Weights(
        _planes(plan, "weights_2bit", weights_2bit, 1, M, K),
        _planes(plan, "weights_4bit", weights_4bit, 2, M, K),
        plan.dense(scales).view(M),
        K,
    )
    inputs = hidden_states, weights_2bit, weights_4bit, scales
    try:
        with in_place.writing(plan, inputs, elementwise=False, output=output) as (written,):
            _fp6.multiply(plan, hidden_states, weights, None, written)
    except _code_objects.NoCodeError as error:
        # That error would send the call to DeepSpeed's own build, which would misread the weights.
        raise RuntimeError(str(error)) from None
