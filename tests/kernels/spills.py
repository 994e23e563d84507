"""The kernels that are known to spill registers. No other may, on any architecture."""

import re
from collections.abc import Collection

# By family, the kernels that multiply tiles.
_MULTIPLYING = {"attention": r"attention_(forward|\w+_grads)_", "fp6": "fp6_linear_"}
TILE_FAMILIES = list(_MULTIPLYING)

# Vega gives each of 512 threads 128 registers. Later chips have at least twice as many.
_VEGA = ["gfx900", "gfx906", "gfx90c"]
_SPILLING_ON_VEGA = {
    f"{kind}_norm_backward_{dtype}"
    for kind in ("rms", "layer")
    for dtype in ("float16", "bfloat16")
}
# These architectures call a function for some products, around which registers are saved.
_SPILLING_ON_TILES = ("gfx10", "sm_70", "sm_75")


def multiplying(family: str, kernels: Collection[str]) -> set[str]:
    found = {name for name in kernels if re.match(_MULTIPLYING[family], name)}
    assert found
    return found


def check(family: str, architecture: str, kernels: Collection[str], spilling: set[str]) -> None:
    if family in _MULTIPLYING and architecture.startswith(_SPILLING_ON_TILES):
        assert spilling <= multiplying(family, kernels), spilling
    else:
        expected = _SPILLING_ON_VEGA.intersection(kernels) if architecture in _VEGA else set()
        assert spilling == expected, spilling
