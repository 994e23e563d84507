"""DeepSpeed's `quantizer` op: group-wise int4 and int8 quantization.

ZeRO++ uses it to compress weights and gradients for communication. MoQ, DeepSpeed's
quantization-aware training, uses the `ds_*` functions, which round values in place.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from opkiln._core import checks
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops.quantizer import codec, moq
from opkiln.deepspeed._ops.quantizer.codec import Asymmetric, QuantizationType, Symmetric
from opkiln.ops import _quantize
from opkiln.ops._quantize import Groups, Shuffle

__all__ = [
    "Asymmetric",
    "QuantizationType",
    "Symmetric",
    "dequantize",
    "dequantize_fp32",
    "dequantize_int4_to_half_experimental",
    "dequantize_int8_to_half_experimental",
    "ds_quantize_asym_fp16",
    "ds_quantize_asym_fp32",
    "ds_quantize_fp16",
    "ds_quantize_fp32",
    "ds_sr_quantize_asym_fp16",
    "ds_sr_quantize_asym_fp32",
    "ds_sr_quantize_fp16",
    "ds_sr_quantize_fp32",
    "loco_quantized_reduction",
    "loco_swizzle_quant",
    "quantize",
    "quantized_reduction",
    "swizzle_quant",
]

_dequantize = planned(codec.decode)


@planned
def _quantize_in_order(
    plan: Plan, input_vals: TensorSpec, groups: int, bits: int, kind: int
) -> list[TensorSpec]:
    checks.check("input_vals", input_vals)
    shape = codec.scale_last_dim(input_vals.shape, 1, codec.codes_in_byte(bits))
    return codec.encode(plan, input_vals, groups, bits, kind, shape=shape)


def quantize(input_vals: Tensor, groups: int, num_bits: int, quant_type: int) -> list[Tensor]:
    """Returns int8 codes, two to a byte along the last dimension for 4 bits, and the parameters."""
    return _quantize_in_order(input_vals, groups, num_bits, quant_type)


def _trimmed_padding(length: int, groups: int) -> int:
    """Returns how many codes of padding ZeRO has cut off the end of a gathered weight.

    Before 0.20, ZeRO trims the codes but keeps every scale. The padding is less than one value for
    each rank, and ZeRO's group sizes are multiples of 8.
    """
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    padding = -length % (8 * groups)
    return padding if padding < max(groups, ranks) else 0


def _dequantize_trimmed(codes: Tensor, params: Tensor, groups: int, kind: int) -> Tensor:
    padded = torch.nn.functional.pad(codes.flatten(), (0, _trimmed_padding(codes.numel(), groups)))
    values = _dequantize(padded, params, groups, 8, kind, torch.float16)
    return values[: codes.numel()].view(codes.shape or (1,))


def _plan_dequantize(
    plan: Plan, quantized_data: TensorSpec, params: TensorSpec, groups: int, bits: int, kind: int
) -> object:
    checks.check("quantized_data", quantized_data, codec.BYTES)
    if bits == 8 and groups > 0 and quantized_data.numel() % groups:
        return plan.call(_dequantize_trimmed, quantized_data, params, groups, kind)
    return codec.decode(plan, quantized_data, params, groups, bits, kind, torch.float16)


_dequantize_to_half: Callable[..., Tensor] = planned(_plan_dequantize)


def dequantize(
    quantized_data: Tensor, params: Tensor, groups: int, num_bits: int, quant_type: int
) -> Tensor:
    return _dequantize_to_half(quantized_data, params, groups, num_bits, quant_type)


def dequantize_fp32(
    quantized_data: Tensor, params: Tensor, groups: int, num_bits: int, quant_type: int
) -> Tensor:
    return _dequantize(quantized_data, params, groups, num_bits, quant_type, torch.float32)


@planned
def _quantize_shuffled(
    plan: Plan,
    input_vals: TensorSpec,
    error_feedback: TensorSpec | None,
    error_decay: float,
    groups: int,
    bits: int,
    kind: int,
    *cluster: int,
) -> list[TensorSpec]:
    """`cluster` has the numbers of pipeline stages, of nodes, and of devices in a node."""
    checks.check("input_vals", input_vals)
    if min(cluster) < 1:
        raise ValueError("pipeline_size, nodes and devices_per_node must each be at least 1.")
    name = "pipeline_size * nodes * devices_per_node"
    shuffle = Shuffle(codec.exact_quotient("groups", groups, name, math.prod(cluster)), *cluster)
    return codec.encode(
        plan,
        input_vals,
        groups,
        bits,
        kind,
        shuffle=shuffle,
        error=error_feedback,
        error_decay=error_decay,
    )


def swizzle_quant(
    input_vals: Tensor,
    groups: int,
    num_bits: int,
    quant_type: int,
    pipeline_size: int,
    nodes: int,
    devices_per_node: int,
) -> list[Tensor]:
    """Quantizes, and orders the groups for an all-to-all within each node."""
    cluster = pipeline_size, nodes, devices_per_node
    return _quantize_shuffled(input_vals, None, 0.0, groups, num_bits, quant_type, *cluster)


def loco_swizzle_quant(
    input_vals: Tensor,
    error_feedback: Tensor,
    err_beta: float,
    groups: int,
    num_bits: int,
    quant_type: int,
    pipeline_size: int,
    nodes: int,
    devices_per_node: int,
) -> list[Tensor]:
    """Does `swizzle_quant` on the values plus `error_feedback`, and updates `error_feedback`."""
    checks.check("error_feedback", error_feedback)
    options = groups, num_bits, quant_type, pipeline_size, nodes, devices_per_node
    return _quantize_shuffled(input_vals, error_feedback, err_beta, *options)


@planned
def _reduce(
    plan: Plan,
    input_vals: TensorSpec,
    input_scales: TensorSpec,
    error_feedback: TensorSpec | None,
    error_decay: float,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: int,
    parts: int,
) -> list[TensorSpec]:
    if error_feedback is not None:
        checks.check("error_feedback", error_feedback)
    total = codec.decode(
        plan, input_vals, input_scales, in_groups, bits, kind, torch.float16, parts
    )
    shape = codec.scale_last_dim(input_vals.shape, 1, parts)
    return codec.encode(
        plan,
        total,
        out_groups,
        bits,
        kind,
        shape=shape,
        error=error_feedback,
        error_decay=error_decay,
    )


def loco_quantized_reduction(
    input_vals: Tensor,
    input_scales: Tensor,
    error_feedback: Tensor | None,
    err_beta: float,
    in_groups: int,
    out_groups: int,
    num_bits: int,
    quant_type: int,
    devices_per_node: int,
) -> list[Tensor]:
    """Adds up the devices' parts and `error_feedback`, which it updates, and quantizes the sum."""
    options = in_groups, out_groups, num_bits, quant_type, devices_per_node
    return _reduce(input_vals, input_scales, error_feedback, err_beta, *options)


def quantized_reduction(
    input_vals: Tensor,
    input_scales: Tensor,
    in_groups: int,
    out_groups: int,
    num_bits: int,
    quant_type: int,
    devices_per_node: int,
) -> list[Tensor]:
    """Adds up the devices' parts in float16, and quantizes the sum."""
    rest = in_groups, out_groups, num_bits, quant_type, devices_per_node
    return _reduce(input_vals, input_scales, None, 0.0, *rest)


@planned
def _decode_unsigned(
    plan: Plan,
    data_in: TensorSpec,
    scales: TensorSpec,
    minima: TensorSpec,
    count: int,
    size: int,
    bits: int,
) -> TensorSpec:
    checks.check("data_in", data_in, codec.BYTES)
    for name, tensor in (("scales", scales), ("minima", minima)):
        checks.check(name, tensor, (torch.float16,))
        if tensor.numel() != count:
            raise ValueError(f"{name} must have {count} elements, not {tensor.numel()}.")
    if data_in.numel() * 8 != count * size * bits:
        raise ValueError(
            f"data_in must have {count} groups of {size} codes of {bits} bits, not "
            f"{data_in.numel()} bytes."
        )
    output = plan.new((count, size), torch.float16)
    groups = Groups(
        codec.as_groups(plan, data_in, count, size, bits), plan.dense(scales).view(count, 1)
    )
    _quantize.decode_unsigned(plan, groups, plan.dense(minima), bits, output)
    return output


def _decoder_of_unsigned(bits: int) -> Callable[..., Tensor]:
    def decode(
        data_in: Tensor, scales: Tensor, minima: Tensor, num_group: int, group_size: int
    ) -> Tensor:
        """Returns `code / scale + minimum` in float16, with a row for each group."""
        return _decode_unsigned(data_in, scales, minima, num_group, group_size, bits)

    return decode


dequantize_int4_to_half_experimental = _decoder_of_unsigned(4)
dequantize_int8_to_half_experimental = _decoder_of_unsigned(8)


ds_quantize_fp16 = ds_quantize_fp32 = moq.fake_quantizer(has_offset=False, stochastic=False)
ds_quantize_asym_fp16 = ds_quantize_asym_fp32 = moq.fake_quantizer(
    has_offset=True, stochastic=False
)
ds_sr_quantize_fp16 = ds_sr_quantize_fp32 = moq.fake_quantizer(has_offset=False, stochastic=True)
ds_sr_quantize_asym_fp16 = moq.fake_quantizer(has_offset=True, stochastic=True)
ds_sr_quantize_asym_fp32 = ds_sr_quantize_asym_fp16
