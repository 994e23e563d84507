"""The quantized formats, written out from their definitions."""

import torch

FLOATS = {"e4m7": (4, 7), "e4m3": (4, 3), "e5m2": (5, 2), "e3m2": (3, 2), "e2m1": (2, 1)}
FORMATS = ["int8", "int4", *FLOATS]


def integer_codes(groups, bits, symmetric):
    """Returns the codes of each row, and its parameters. The arithmetic is float32's."""
    groups = groups.float()
    high, low = groups.amax(1, keepdim=True), groups.amin(1, keepdim=True)
    span = 2 * groups.abs().amax(1, keepdim=True) if symmetric else high - low
    offset = torch.zeros_like(high) if symmetric else (high + low) / 2
    gain = torch.where(span == 0, 1.0, torch.tensor(2.0**bits).div(span))
    codes = ((groups - offset) * gain).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return codes.long(), 1 / gain if symmetric else torch.cat([1 / gain, offset], 1)


def integer_values(codes, params, dtype):
    offset = params[:, 1:].double() if params.size(1) == 2 else 0
    return (codes * params[:, :1].double() + offset).float().to(dtype)


def integer_bytes(codes, bits):
    """Along the last dimension, which is padded to a whole byte."""
    if bits == 4:
        codes = torch.nn.functional.pad(codes % 16, (0, codes.size(-1) % 2))
        codes = 16 * codes[..., 0::2] + codes[..., 1::2]
    return (codes % 256).to(torch.uint8)


def float_table(format, subnormals=True):
    """The value of each code."""
    exponent_bits, mantissa_bits = FLOATS[format]
    bias, magnitudes = 2 ** (exponent_bits - 1) - 1, []
    for exponent in range(2**exponent_bits):
        for mantissa in range(2**mantissa_bits):
            fraction = mantissa / 2**mantissa_bits
            is_subnormal = subnormals and exponent == 0
            significand = 2 * fraction if is_subnormal else 1 + fraction
            magnitudes.append(significand * 2.0 ** (exponent - bias))
    return torch.tensor(magnitudes + [-each for each in magnitudes], dtype=torch.float64)


def float_bits(format):
    return 1 + sum(FLOATS[format])


def _regroup(numbers, bits, new_bits):
    stream = (numbers.long()[..., None] >> torch.arange(bits) & 1).flatten(-2)
    stream = torch.nn.functional.pad(stream, (0, -stream.size(-1) % new_bits))
    return (stream.unflatten(-1, (-1, new_bits)) << torch.arange(new_bits)).sum(-1)


def float_bytes(codes, format):
    return _regroup(codes, float_bits(format), 8).to(torch.uint8)


def float_codes(data, format, size):
    return _regroup(data, 8, float_bits(format))[..., :size]


def assert_nearest(values, codes, scales, table):
    """No code would have been closer, but for float32's rounding of value / scale."""
    scaled = values.double() / scales.double()
    ordered = table.sort().values
    above = torch.searchsorted(ordered, scaled).clamp(1, len(ordered) - 1)
    best = torch.minimum((ordered[above] - scaled).abs(), (ordered[above - 1] - scaled).abs())
    slack = 2**-20 * (scaled.abs() + table[table > 0].min() * 2**7)
    assert ((table[codes] - scaled).abs() <= best + slack).all()
