"""DeepSpeed's `quantizer` op: group-wise int4 and int8 quantization.

ZeRO++ uses it to compress weights and gradients for communication. MoQ, DeepSpeed's
quantization-aware training, uses the `ds_*` functions, which round values in place.
"""

import enum
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from opkiln._core import checks, in_place
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import Shape, TensorSpec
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

_BYTES = (torch.int8, torch.uint8)
_MAX_FAKE_BITS = 30


class QuantizationType(enum.IntEnum):
    Symmetric = 0
    Asymmetric = 1


Symmetric, Asymmetric = QuantizationType


def _exact_quotient(what: str, total: int, name: str, count: int) -> int:
    if count < 1 or total % count:
        raise ValueError(f"{name} must divide the {total} {what}, and {count} does not.")
    return total // count


def _codes_in_byte(bits: int) -> int:
    if bits not in _quantize.INTEGER_BITS:
        raise ValueError(f"num_bits must be 4 or 8, not {bits}.")
    return 8 // bits


def _scale_last_dim(shape: Shape, times: int, over: int = 1) -> Shape:
    """Returns the shape with its last dimension multiplied by `times / over`."""
    *leading, last = shape or (1,)
    if last * times % over:
        raise ValueError(f"The last dimension must be a multiple of {over}, not {last}.")
    return *leading, last * times // over


def _has_fast_math(plan: Plan) -> bool:
    """Whether DeepSpeed's own build would use fast math, which can change a scale's last bit.

    DeepSpeed's builder passes that flag to nvcc, and not to hipcc.
    """
    return plan.gpu is not None and plan.gpu.vendor == "cuda"


def _close_gaps(padded: Tensor, size: int, gapless: Tensor) -> None:
    """Converts the kernels' codes, where each group is padded to a whole byte, to DeepSpeed's.

    DeepSpeed packs 4-bit codes without gaps, so two groups of odd size share a byte.
    """
    nibbles = torch.stack([padded >> 4, padded & 15], dim=-1).flatten(1)[:, :size].reshape(-1, 2)
    gapless.view(-1).view(torch.uint8).copy_(nibbles[:, 0] << 4 | nibbles[:, 1])


def _open_gaps(gapless: Tensor, size: int, padded: Tensor) -> None:
    codes = gapless.contiguous().view(-1).view(torch.uint8)
    nibbles = torch.stack([codes >> 4, codes & 15], dim=-1).view(len(padded), size)
    nibbles = torch.nn.functional.pad(nibbles, (0, 1))
    padded.copy_(nibbles[:, 0::2] << 4 | nibbles[:, 1::2])


def _as_groups(plan: Plan, codes: TensorSpec, count: int, size: int, bits: int) -> TensorSpec:
    """Returns DeepSpeed's codes as the kernels read them, with a row of whole bytes per group."""
    shape = count, _quantize.code_bytes(size, bits)
    if size * bits % 8 == 0:
        return plan.dense(codes).view(*shape)
    plan.call(_open_gaps, codes, size, padded := plan.new(shape, torch.uint8))
    return padded


def _encode(
    plan: Plan,
    values: TensorSpec,
    count: int,
    bits: int,
    kind: int,
    *,
    shape: Shape | None = None,
    shuffle: Shuffle | None = None,
    error: TensorSpec | None = None,
    error_decay: float = 0.0,
) -> list[TensorSpec]:
    """Returns the codes, flat or in `shape`, and each group's scale and offset, or "params"."""
    size = _exact_quotient("values", values.numel(), "groups", count)
    name = "The number of codes in a byte"
    length = _exact_quotient("values", values.numel(), name, _codes_in_byte(bits))
    codes = plan.new((length,) if shape is None else shape, torch.int8)
    columns = 2 if QuantizationType(kind) == Asymmetric else 1
    params = (plan.new if size else plan.zeros)((count, columns), torch.float32)
    rows, has_gaps = (count, _quantize.code_bytes(size, bits)), size * bits % 8 != 0
    groups = Groups(plan.new(rows, torch.uint8) if has_gaps else codes.view(*rows), params)
    encode = functools.partial(
        _quantize.encode_integers,
        shuffle=shuffle,
        error_decay=error_decay,
        divides_quickly=_has_fast_math(plan) and values.dtype == torch.float16,
    )
    if error is None:
        encode(plan, values, groups, bits)
    else:
        if error.numel() != values.numel():
            raise ValueError(
                f"error_feedback must have {values.numel()} elements, not {error.numel()}."
            )
        if in_place.may_overlap(values, error):  # The swizzle would let groups overwrite others.
            values = plan.copy(plan.new_like(values), values)
        with in_place.writing(plan, (error,), error_feedback=error) as (written,):
            encode(plan, values, groups, bits, error=written)
    if has_gaps:
        plan.call(_close_gaps, groups.codes, size, codes)
    return [codes, params]


def _decode(
    plan: Plan,
    quantized_data: TensorSpec,
    params: TensorSpec,
    count: int,
    bits: int,
    kind: int,
    dtype: torch.dtype,
    parts: int | None = None,
) -> TensorSpec:
    """Returns the values in the codes' shape, or else the flat sum of their equal `parts`."""
    checks.check("quantized_data", quantized_data, _BYTES)
    checks.check("params", params, (torch.float32,))
    size = _exact_quotient("values", quantized_data.numel() * _codes_in_byte(bits), "groups", count)
    columns = 2 if QuantizationType(kind) == Asymmetric else 1
    if params.numel() != count * columns:
        raise ValueError(
            f"params must have {columns} for each of {count} groups, not {params.numel()} in all."
        )
    if parts is None:
        shape, parts = _scale_last_dim(quantized_data.shape, 8 // bits), 1
    else:
        shape = (_exact_quotient("groups", count, "devices_per_node", parts) * size,)
    output, scales = plan.new(shape, dtype), plan.dense(params).view(count, columns)
    groups = Groups(_as_groups(plan, quantized_data, count, size, bits), scales)
    _quantize.decode_integers(plan, groups, bits, output, parts)
    return output


_dequantize = planned(_decode)


@planned
def _quantize_in_order(
    plan: Plan, input_vals: TensorSpec, groups: int, bits: int, kind: int
) -> list[TensorSpec]:
    checks.check("input_vals", input_vals)
    shape = _scale_last_dim(input_vals.shape, 1, _codes_in_byte(bits))
    return _encode(plan, input_vals, groups, bits, kind, shape=shape)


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
    checks.check("quantized_data", quantized_data, _BYTES)
    if bits == 8 and groups > 0 and quantized_data.numel() % groups:
        return plan.call(_dequantize_trimmed, quantized_data, params, groups, kind)
    return _decode(plan, quantized_data, params, groups, bits, kind, torch.float16)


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
    shuffle = Shuffle(_exact_quotient("groups", groups, name, math.prod(cluster)), *cluster)
    return _encode(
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
    total = _decode(plan, input_vals, input_scales, in_groups, bits, kind, torch.float16, parts)
    shape = _scale_last_dim(input_vals.shape, 1, parts)
    return _encode(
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
    checks.check("data_in", data_in, _BYTES)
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
    groups = Groups(_as_groups(plan, data_in, count, size, bits), plan.dense(scales).view(count, 1))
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
            divides_quickly=_has_fast_math(plan) and vals.dtype != torch.bfloat16,
        )


def _fake_quantizer(*, has_offset: bool, stochastic: bool) -> Callable[..., Tensor]:
    def round_in_place(vals: Tensor, groups: int, bits: int) -> Tensor:
        """Rounds each group to 2^bits levels. The dtype suffix of the exported name is ignored."""
        _round_in_place(vals, groups, bits, has_offset, stochastic)
        return vals

    return round_in_place


ds_quantize_fp16 = ds_quantize_fp32 = _fake_quantizer(has_offset=False, stochastic=False)
ds_quantize_asym_fp16 = ds_quantize_asym_fp32 = _fake_quantizer(has_offset=True, stochastic=False)
ds_sr_quantize_fp16 = ds_sr_quantize_fp32 = _fake_quantizer(has_offset=False, stochastic=True)
ds_sr_quantize_asym_fp16 = _fake_quantizer(has_offset=True, stochastic=True)
ds_sr_quantize_asym_fp32 = ds_sr_quantize_asym_fp16
