"""Plans encoding and decoding in the layout of DeepSpeed's codes, on opkiln's integer kernels."""

import enum
import functools

import torch
from torch import Tensor

from opkiln._core import checks, in_place
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import Shape, TensorSpec
from opkiln.ops import _quantize
from opkiln.ops._quantize import Groups, Shuffle

BYTES = (torch.int8, torch.uint8)


class QuantizationType(enum.IntEnum):
    Symmetric = 0
    Asymmetric = 1


Symmetric, Asymmetric = QuantizationType


def exact_quotient(what: str, total: int, name: str, count: int) -> int:
    if count < 1 or total % count:
        raise ValueError(f"{name} must divide the {total} {what}, and {count} does not.")
    return total // count


def codes_in_byte(bits: int) -> int:
    if bits not in _quantize.INTEGER_BITS:
        raise ValueError(f"num_bits must be 4 or 8, not {bits}.")
    return 8 // bits


def scale_last_dim(shape: Shape, times: int, over: int = 1) -> Shape:
    """Returns the shape with its last dimension multiplied by `times / over`."""
    *leading, last = shape or (1,)
    if last * times % over:
        raise ValueError(f"The last dimension must be a multiple of {over}, not {last}.")
    return *leading, last * times // over


def has_fast_math(plan: Plan) -> bool:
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


def as_groups(plan: Plan, codes: TensorSpec, count: int, size: int, bits: int) -> TensorSpec:
    """Returns DeepSpeed's codes as the kernels read them, with a row of whole bytes per group."""
    shape = count, _quantize.code_bytes(size, bits)
    if size * bits % 8 == 0:
        return plan.dense(codes).view(*shape)
    plan.call(_open_gaps, codes, size, padded := plan.new(shape, torch.uint8))
    return padded


def encode(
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
    size = exact_quotient("values", values.numel(), "groups", count)
    name = "The number of codes in a byte"
    length = exact_quotient("values", values.numel(), name, codes_in_byte(bits))
    codes = plan.new((length,) if shape is None else shape, torch.int8)
    columns = 2 if QuantizationType(kind) == Asymmetric else 1
    params = (plan.new if size else plan.zeros)((count, columns), torch.float32)
    rows, has_gaps = (count, _quantize.code_bytes(size, bits)), size * bits % 8 != 0
    groups = Groups(plan.new(rows, torch.uint8) if has_gaps else codes.view(*rows), params)
    launch = functools.partial(
        _quantize.encode_integers,
        shuffle=shuffle,
        error_decay=error_decay,
        divides_quickly=has_fast_math(plan) and values.dtype == torch.float16,
    )
    if error is None:
        launch(plan, values, groups, bits)
    else:
        if error.numel() != values.numel():
            raise ValueError(
                f"error_feedback must have {values.numel()} elements, not {error.numel()}."
            )
        if in_place.may_overlap(values, error):  # The swizzle would let groups overwrite others.
            values = plan.copy(plan.new_like(values), values)
        with in_place.writing(plan, (error,), error_feedback=error) as (written,):
            launch(plan, values, groups, bits, error=written)
    if has_gaps:
        plan.call(_close_gaps, groups.codes, size, codes)
    return [codes, params]


def decode(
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
    checks.check("quantized_data", quantized_data, BYTES)
    checks.check("params", params, (torch.float32,))
    size = exact_quotient("values", quantized_data.numel() * codes_in_byte(bits), "groups", count)
    columns = 2 if QuantizationType(kind) == Asymmetric else 1
    if params.numel() != count * columns:
        raise ValueError(
            f"params must have {columns} for each of {count} groups, not {params.numel()} in all."
        )
    if parts is None:
        shape, parts = scale_last_dim(quantized_data.shape, 8 // bits), 1
    else:
        shape = (exact_quotient("groups", count, "devices_per_node", parts) * size,)
    output, scales = plan.new(shape, dtype), plan.dense(params).view(count, columns)
    groups = Groups(as_groups(plan, quantized_data, count, size, bits), scales)
    _quantize.decode_integers(plan, groups, bits, output, parts)
    return output
