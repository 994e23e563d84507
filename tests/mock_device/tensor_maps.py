"""The mock driver's encoding of a tensor map, which executor/bulk_copies.cc reads."""

import struct

from tests.mock_device.machine import INVALID_VALUE, Refusal

# No address has these bits, so a map that was never encoded does not pass for one.
_MARK = 0xE7C0DED0_7E7502AA


def encode(
    address: int, sizes: list[int], strides: list[int], box: list[int], swizzle: int
) -> bytes:
    """Checks the limits that CUDA documents for cuTensorMapEncodeTiled. Strides count bytes."""
    span = {2: 64, 3: 128}.get(swizzle)
    limits = {
        "an address that is aligned to 16 bytes": address != 0 and address % 16 == 0,
        "sizes from 1 to 2^32": all(0 < size <= 2**32 for size in sizes),
        "strides that are multiples of 16 bytes": all(stride % 16 == 0 for stride in strides),
        "strides under 2^40 bytes": max(strides) < 2**40,
        "a box with sides from 1 to 256": all(0 < side <= 256 for side in box),
        # The driver allows more than this, which the executor does not model.
        "a flat box as wide as its swizzle": 2 * box[0] == span and box[2:] == [1, 1, 1],
    }
    for need, is_met in limits.items():
        if not is_met:
            raise Refusal(INVALID_VALUE, f"a tensor map needs {need}")
    return struct.pack("11Q2I32x", _MARK, address, *sizes, *strides, box[1], span)
