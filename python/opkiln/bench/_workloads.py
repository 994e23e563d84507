"""The shapes that optimizers are timed on."""

import math

Shape = tuple[int, ...]


def _gpt2_large() -> list[Shape]:
    width = 1280

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    norm: list[Shape] = [(width,), (width,)]
    attention = norm + linear(width, 3 * width) + linear(width, width)
    feed_forward = norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(50257, width), (1024, width), *(attention + feed_forward) * 36]


_PROTEIN_MODEL_BLOCK: list[Shape] = [
    *[(128,), (128,), (256,), (256,)],
    *[(128, 128), (128, 128), (256, 256), (4, 128), (128, 512)],
]

PARAMETERS = {"large": _gpt2_large(), "many-small": _PROTEIN_MODEL_BLOCK * 500}

OFFLOADED: list[Shape] = [(2**27,)]  # ZeRO gives a CPU optimizer one flat tensor for each group.

TENFOLD: dict[str, tuple[list[Shape], list[Shape]]] = {
    "450 to 4,500 small tensors": (_PROTEIN_MODEL_BLOCK * 50, PARAMETERS["many-small"]),
    "4,500 to 45,000 small tensors": (PARAMETERS["many-small"], _PROTEIN_MODEL_BLOCK * 5000),
    "a tenth of each large tensor to all of it": (
        [(math.prod(shape) // 10,) for shape in PARAMETERS["large"]],
        PARAMETERS["large"],
    ),
}
