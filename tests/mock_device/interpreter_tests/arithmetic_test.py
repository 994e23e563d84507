"""What the compiler makes of C++'s arithmetic gives NumPy's and Python's results, bit for bit."""

import itertools
import os
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.mock_device import code_object, interpreter

THREADS = 64


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def dot(a, b, layout):
    left, right = (struct.unpack(layout, each.to_bytes(4, "little")) for each in (a, b))
    return sum(x * y for x, y in zip(left, right, strict=True))


def compare(a, b):
    tests = a < b, a <= 100, a == b, b >= 7, a > 50, b != 1
    return sum(test * 2**bit for bit, test in enumerate(tests))


# These take Python's integers and the type's number of bits. The result is then wrapped.
ON_INTEGERS = {
    "divide": lambda a, b, n: quotient(a, b),
    "compare": lambda a, b, n: compare(a, b),
    "remainder": lambda a, b, n: a - b * quotient(a, b),
    "by_seven": lambda a, b, n: quotient(a, 7),
    "polynomial": lambda a, b, n: a * b + a - 3 * b,
    "shifts": lambda a, b, n: (a << b % 8) ^ (a >> b % n),
    "logic": lambda a, b, n: (~(a ^ b) & (a >> 3)) | (~(a >> 2) & ~b),
    "extremes": lambda a, b, n: min(a, b) ^ (max(a, 9) >> 1),
    "distance": lambda a, b, n: max(a - b, 0),
    "scratch": lambda a, b, n: a * (b % 8),
    "bits": lambda a, b, n: (
        a.bit_count() + 3 * (n - a.bit_length() if a else 70) + (b & -b).bit_length() - 1
    ),
    "registers": lambda a, b, n: a,
    "either": lambda a, b, n: a,
    "signed_dot": lambda a, b, n: a + dot(a, b, "4b"),
    "unsigned_dot": lambda a, b, n: a + dot(a, b, "4B"),
    "difference": lambda a, b, n: abs(a - b) + 5,
    "reverse": lambda a, b, n: int(f"{a:0{n}b}"[::-1], 2),
}
ON_FLOATS = {
    "divide": lambda a, b: a / b,
    "compare": compare,
    "polynomial": lambda a, b: a * b + a - b,
    "floor": lambda a, b: np.floor(a),
    "ceil": lambda a, b: np.ceil(a),
    "trunc": lambda a, b: np.trunc(a),
    "rint": lambda a, b: np.rint(a),
    "whole": lambda a, b: np.where(abs(a) < 6e4, np.trunc(a) + 0, -1),
    "is_normal": lambda a, b: np.isfinite(a) & (abs(a) >= np.finfo(a.dtype).tiny),
}


def operands(dtype, count):
    """Returns every pair of the type's edge cases, and then random bits of every magnitude."""
    random = np.random.default_rng(0)
    values = random.integers(0, 256, (2, count * dtype.itemsize), np.uint8).view(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        edges = [0, -0.0, 1, -2.5, 100, info.max, info.smallest_subnormal, np.inf, np.nan]
        values[:, ::4] = random.normal(0, 50, (2, count // 4))
    else:
        info = np.iinfo(dtype)
        edges = [0, 1, 7, 100, info.max, info.min + 1, info.max // 2 + 1]
        values >>= random.integers(0, info.bits, values.shape).astype(dtype)
    values[:, : len(edges) ** 2] = np.array([*itertools.product(edges, edges)], dtype).T
    if dtype.kind != "f":  # C++ leaves these quotients undefined.
        values[1, (values[1] == 0) | ((values[0] == info.min) & (values[1] == -1))] = 3
    return values


def expected_of(operation, a, b):
    if a.dtype.kind == "f":
        with np.errstate(all="ignore"):
            return ON_FLOATS[operation](a, b).astype(a.dtype)
    pairs, bits = zip(a.tolist(), b.tolist(), strict=True), 8 * a.itemsize
    exact = [ON_INTEGERS[operation](x, y, bits) % 2**64 for x, y in pairs]
    return np.array(exact, np.uint64).astype(a.dtype)


@pytest.mark.parametrize("architecture", os.environ["OPKILN_TEST_ARCHITECTURES"].split())
def test_every_kernel(architecture):
    image = (Path(__file__).parent / architecture / "arithmetic.hsaco").read_bytes()
    with pytest.raises(interpreter.KernelFault, match="unknown instruction `s_sethalt`"):
        interpreter.run(image, "unknown", bytes(24), 1, THREADS)
    kernels, wrong = sorted(code_object.parse(image).kernels.keys() - {"unknown"}), {}
    for kernel in kernels:
        unit, *words, dtype = kernel.split("_")
        count = 128 if unit == "blocks" else 2**16 if "divide_float" in kernel else 2**10
        a, b = operands(np.dtype(dtype), count)
        actual, expected = np.zeros_like(a), expected_of("_".join(words), a, b)
        spans = [(each.ctypes.data, each.nbytes) for each in (a, b, actual)]
        arguments = struct.pack("3P", *(address for address, _ in spans))
        blocks = count if unit == "blocks" else count // THREADS
        interpreter.run(image, kernel, arguments, blocks, THREADS, allocations=spans)
        same = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
        for at in np.flatnonzero(~same & ~(np.isnan(actual) & np.isnan(expected)))[:1]:
            wrong[kernel] = a[at], b[at], actual[at], expected[at]
    assert len(kernels) > 100
    assert wrong == {}
