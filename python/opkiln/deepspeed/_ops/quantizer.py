"""DeepSpeed's `quantizer` op: group-wise int4 and int8 quantization.

ZeRO++ uses it to compress weights and gradients for communication. MoQ, DeepSpeed's
quantization-aware training, uses the `ds_*` functions, which round values in place.
"""

import enum
from collections.abc import Callable

import torch
from torch import Tensor

from opkiln._core import checks, in_place
from opkiln._core.launch_cache import cached_launch
from opkiln._placement import Placement
from opkiln.ops import _quantize
from opkiln.ops._quantize import Encoding, Groups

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


def _scale_last_dim(shape: torch.Size, times: int, over: int = 1) -> tuple[int, ...]:
    """Returns the shape with its last dimension multiplied by `times / over`."""
    *leading, last = shape or (1,)
    if last * times % over:
        raise ValueError(f"The last dimension must be a multiple of {over}, not {last}.")
    return *leading, last * times // over


def _has_fast_math(place: Placement | None) -> bool:
    """Whether DeepSpeed's own build would use fast math, which can change a scale's last bit.

    DeepSpeed's builder passes that flag to nvcc, and not to hipcc.
    """
    return place is not None and place.vendor == "cuda"


def _to_gapless(codes: Tensor, size: int, bits: int) -> Tensor:
    """Converts the kernels' codes, where each group is padded to a whole byte, to DeepSpeed's.

    DeepSpeed packs 4-bit codes without gaps, so two groups of odd size share a byte.
    """
    if size * bits % 8:
        nibbles = torch.stack([codes >> 4, codes & 15], dim=-1).flatten(1)[:, :size].reshape(-1, 2)
        codes = nibbles[:, 0] << 4 | nibbles[:, 1]
    return codes.view(torch.int8).view(-1)


def _to_padded_groups(codes: Tensor, count: int, size: int, bits: int) -> Tensor:
    """Converts DeepSpeed's gapless codes to the kernels', with a row of whole bytes per group."""
    codes = codes.contiguous().view(-1).view(torch.uint8)
    if size * bits % 8 == 0:
        return codes.view(count, size * bits // 8)
    nibbles = torch.stack([codes >> 4, codes & 15], dim=-1).view(count, size)
    nibbles = torch.nn.functional.pad(nibbles, (0, 1))
    return nibbles[:, 0::2] << 4 | nibbles[:, 1::2]


def _encode(
    values: Tensor,
    count: int,
    bits: int,
    kind: int,
    shuffle: tuple[int, int, int, int] = (0, 0, 0, 0),
    error: Tensor | None = None,
    error_decay: float = 0.0,
) -> list[Tensor]:
    """Returns the flat codes, and each group's scale and offset, which DeepSpeed calls params."""
    place = checks.native_place(input_vals=values, error_feedback=error)
    size = _exact_quotient("values", values.numel(), "groups", count)
    _exact_quotient("values", values.numel(), "The number of codes in a byte", _codes_in_byte(bits))
    has_offset = QuantizationType(kind) == Asymmetric
    groups = _quantize.new_groups(values, count, size, bits, has_offset)
    if size == 0:
        groups.scales.zero_()
    quickly = _has_fast_math(place) and values.dtype == torch.float16
    encoding = Encoding(shuffle, None, error_decay, quickly)
    if error is None:
        _quantize.encode_integers(place, values.detach(), groups, bits, encoding)
    else:
        if error.numel() != values.numel():
            raise ValueError(
                f"error_feedback must have {values.numel()} elements, not {error.numel()}."
            )
        if in_place.overlap(values, error):  # The swizzle would let one group overwrite another.
            values = values.clone()
        with in_place.writing((error,), error_feedback=error) as (written,):
            _quantize.encode_integers(place, values, groups, bits, encoding._replace(error=written))
    return [_to_gapless(groups.codes, size, bits), groups.scales]


def _decode(
    codes: Tensor,
    params: Tensor,
    count: int,
    bits: int,
    kind: int,
    dtype: torch.dtype,
    parts: int = 1,
) -> Tensor:
    """Returns the flat values, or with several `parts`, the sum of that many equal parts."""
    checks.check("quantized_data", codes, _BYTES)
    checks.check("params", params, (torch.float32,))
    place = checks.native_place(quantized_data=codes, params=params)
    size = _exact_quotient("values", codes.numel() * _codes_in_byte(bits), "groups", count)
    columns = 2 if QuantizationType(kind) == Asymmetric else 1
    if params.numel() != count * columns:
        raise ValueError(
            f"params must have {columns} for each of {count} groups, not {params.numel()} in all."
        )
    length = _exact_quotient("groups", count, "devices_per_node", parts) * size
    output = codes.new_empty(length, dtype=dtype)
    scales = checks.dense(params).view(count, columns)
    groups = Groups(_to_padded_groups(codes, count, size, bits), scales)
    _quantize.decode_integers(place, groups, bits, output, parts)
    return output


@cached_launch
def quantize(input_vals: Tensor, groups: int, num_bits: int, quant_type: int) -> list[Tensor]:
    """Returns int8 codes, two to a byte along the last dimension for 4 bits, and the parameters."""
    checks.check("input_vals", input_vals)
    shape = _scale_last_dim(input_vals.shape, 1, _codes_in_byte(num_bits))
    codes, params = _encode(input_vals, groups, num_bits, quant_type)
    return [codes.view(shape), params]


def _trimmed_padding(length: int, groups: int) -> int:
    """Returns how many codes of padding ZeRO has cut off the end of a gathered weight.

    Before 0.20, ZeRO trims the codes but keeps every scale. The padding is less than one value for
    each rank, and ZeRO's group sizes are multiples of 8.
    """
    if groups < 1 or length % groups == 0:
        return 0
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    padding = -length % (8 * groups)
    return padding if padding < max(groups, ranks) else 0


@cached_launch
def dequantize(
    quantized_data: Tensor, params: Tensor, groups: int, num_bits: int, quant_type: int
) -> Tensor:
    checks.check("quantized_data", quantized_data, _BYTES)
    codes, length = quantized_data, quantized_data.numel()
    if num_bits == 8 and (padding := _trimmed_padding(length, groups)):
        codes = torch.nn.functional.pad(codes.flatten(), (0, padding))
    values = _decode(codes, params, groups, num_bits, quant_type, torch.float16)
    return values[: length * 8 // num_bits].view(
        _scale_last_dim(quantized_data.shape, 8 // num_bits)
    )


def dequantize_fp32(
    quantized_data: Tensor, params: Tensor, groups: int, num_bits: int, quant_type: int
) -> Tensor:
    values = _decode(quantized_data, params, groups, num_bits, quant_type, torch.float32)
    return values.view(_scale_last_dim(quantized_data.shape, 8 // num_bits))


def _shuffle(groups: int, stages: int, nodes: int, devices: int) -> tuple[int, int, int, int]:
    if min(stages, nodes, devices) < 1:
        raise ValueError("pipeline_size, nodes and devices_per_node must each be at least 1.")
    name = "pipeline_size * nodes * devices_per_node"
    return _exact_quotient("groups", groups, name, stages * nodes * devices), stages, nodes, devices


@cached_launch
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
    checks.check("input_vals", input_vals)
    shuffle = _shuffle(groups, pipeline_size, nodes, devices_per_node)
    return _encode(input_vals, groups, num_bits, quant_type, shuffle)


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
    checks.check("input_vals", input_vals)
    checks.check("error_feedback", error_feedback)
    shuffle = _shuffle(groups, pipeline_size, nodes, devices_per_node)
    return _encode(input_vals, groups, num_bits, quant_type, shuffle, error_feedback, err_beta)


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
    if error_feedback is not None:
        checks.check("error_feedback", error_feedback)
    total = _decode(
        input_vals, input_scales, in_groups, num_bits, quant_type, torch.float16, devices_per_node
    )
    shape = _scale_last_dim(input_vals.shape, 1, devices_per_node)
    codes, params = _encode(
        total, out_groups, num_bits, quant_type, error=error_feedback, error_decay=err_beta
    )
    return [codes.view(shape), params]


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
    return loco_quantized_reduction(input_vals, input_scales, None, 0.0, *rest)


def _decoder_of_unsigned(bits: int) -> Callable[..., Tensor]:
    def decode(
        data_in: Tensor, scales: Tensor, minima: Tensor, num_group: int, group_size: int
    ) -> Tensor:
        """Returns `code / scale + minimum` in float16, with a row for each group."""
        checks.check("data_in", data_in, _BYTES)
        for name, tensor in (("scales", scales), ("minima", minima)):
            checks.check(name, tensor, (torch.float16,))
            if tensor.numel() != num_group:
                raise ValueError(f"{name} must have {num_group} elements, not {tensor.numel()}.")
        if data_in.numel() * 8 != num_group * group_size * bits:
            raise ValueError(
                f"data_in must have {num_group} groups of {group_size} codes of {bits} bits, not "
                f"{data_in.numel()} bytes."
            )
        place = checks.native_place(data_in=data_in, scales=scales, minima=minima)
        output = scales.new_empty((num_group, group_size))
        codes = _to_padded_groups(data_in, num_group, group_size, bits)
        groups = Groups(codes, checks.dense(scales).view(num_group, 1))
        _quantize.decode_unsigned(place, groups, checks.dense(minima), bits, output)
        return output

    return decode


dequantize_int4_to_half_experimental = _decoder_of_unsigned(4)
dequantize_int8_to_half_experimental = _decoder_of_unsigned(8)


def _fake_quantizer(*, has_offset: bool, stochastic: bool) -> Callable[..., Tensor]:
    def round_in_place(vals: Tensor, groups: int, bits: int) -> Tensor:
        """Rounds each group to 2^bits levels. The dtype suffix of the exported name is ignored."""
        checks.check("vals", vals)
        place = checks.native_place(vals=vals)
        if groups < 1:
            raise ValueError(f"groups must be at least 1, not {groups}.")
        # MoQ uses one group count for all weights, so a remainder is allowed and left unrounded.
        size = vals.numel() // groups
        if not 1 <= bits <= _MAX_FAKE_BITS:
            raise ValueError(f"bits must be from 1 to {_MAX_FAKE_BITS}, not {bits}.")
        with in_place.writing((vals,), vals=vals) as (written,):
            _quantize.fake_quantize(
                place,
                written.view(-1)[: groups * size].view(groups, size),
                bits,
                has_offset=has_offset,
                stochastic=stochastic,
                divides_quickly=_has_fast_math(place) and vals.dtype != torch.bfloat16,
            )
        return vals

    return round_in_place


ds_quantize_fp16 = ds_quantize_fp32 = _fake_quantizer(has_offset=False, stochastic=False)
ds_quantize_asym_fp16 = ds_quantize_asym_fp32 = _fake_quantizer(has_offset=True, stochastic=False)
ds_sr_quantize_fp16 = ds_sr_quantize_fp32 = _fake_quantizer(has_offset=False, stochastic=True)
ds_sr_quantize_asym_fp16 = _fake_quantizer(has_offset=True, stochastic=True)
ds_sr_quantize_asym_fp32 = ds_sr_quantize_asym_fp16
