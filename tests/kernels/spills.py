"""The kernels that are known to spill registers. No other may, on any architecture."""

import re
from collections.abc import Collection

# By family, the kernels that multiply tiles.
_MULTIPLYING = {
    "attention": r"attention_\w*(forward|grads)_",
    "fp6": "fp6_linear_",
    "grouped_gemm": "grouped_gemm_",
}
TILE_FAMILIES = list(_MULTIPLYING)

# Volta and Turing multiply bfloat16 with plain FMAs, whose operands take twice the registers. From
# Ampere on, attention's tiles fill the registers, and a few words of addresses may not fit.
MOST_BYTES_FROM_AMPERE_ON = 64
_SPILLING_ON = {"attention": ("sm_",)}


def multiplying(family: str, kernels: Collection[str]) -> set[str]:
    found = {name for name in kernels if re.match(_MULTIPLYING[family], name)}
    assert found
    return found


def check(family: str, architecture: str, kernels: Collection[str], spilling: set[str]) -> None:
    if architecture.startswith(_SPILLING_ON.get(family, ())):
        assert spilling <= multiplying(family, kernels), spilling
    else:
        assert not spilling, spilling
