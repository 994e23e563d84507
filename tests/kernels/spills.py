"""The kernels that are known to spill registers. No other may, on any architecture."""

import re
from collections.abc import Collection

# By family, the kernels that multiply tiles.
_MULTIPLYING = {"attention": r"attention_(forward|\w+_grads)_", "fp6": "fp6_linear_"}
TILE_FAMILIES = list(_MULTIPLYING)

# These architectures call a function for some products, around which registers are saved.
_SPILLING_ON = {"attention": ("gfx10", "sm_70", "sm_75"), "fp6": ("sm_70", "sm_75")}


def multiplying(family: str, kernels: Collection[str]) -> set[str]:
    found = {name for name in kernels if re.match(_MULTIPLYING[family], name)}
    assert found
    return found


def check(family: str, architecture: str, kernels: Collection[str], spilling: set[str]) -> None:
    if architecture.startswith(_SPILLING_ON.get(family, ())):
        assert spilling <= multiplying(family, kernels), spilling
    else:
        assert not spilling, spilling
