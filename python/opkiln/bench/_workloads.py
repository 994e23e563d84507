"""The shapes that ops are timed on."""

import math
import re
from collections.abc import Sequence

Shape = tuple[int, ...]

_MAX_TENSORS, _MAX_VALUES = 10**6, 2**36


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

# The ops over rows are timed on these matrices. Each has 2^27 elements, to within a row.
MATRICES: dict[str, Shape] = {"rows": (32768, 4096)} | {
    f"rows-{width}": (2**27 // width, width) for width in (768, 1024, 2048, 16384)
}
# The fast kernels take neither: the first's rows are not multiples of 16 bytes, and the second's
# do not fit in registers.
UNALIGNED_ROWS: Shape = (32768, 4095)
LONG_ROWS: Shape = (2048, 65536)

# Sequences, heads, queries and keys, as in OpenFold's extra-MSA stack and its structure module.
OPENFOLD_SCORES: list[Shape] = [(256, 8, 256, 256), (256, 8, 250, 250), (1, 12, 301, 301)]
OPENFOLD_VALUE_WIDTH = 8

# On so small a matrix, the host's time is all that a call takes.
SMALL: Shape = (4, 1024)
# Calls with changing lengths take every number of rows up to this matrix's.
LONGEST: Shape = (1024, 1024)

# ZeRO gives a CPU optimizer one flat tensor for each group.
CPU_PARAMETERS: dict[str, list[Shape]] = {"flat": [(2**27,)]}

TENFOLD: dict[str, tuple[list[Shape], list[Shape]]] = {
    "450 to 4,500 small tensors": (_PROTEIN_MODEL_BLOCK * 50, PARAMETERS["many-small"]),
    "4,500 to 45,000 small tensors": (PARAMETERS["many-small"], _PROTEIN_MODEL_BLOCK * 5000),
    "a tenth of each large tensor to all of it": (
        [(math.prod(shape) // 10,) for shape in PARAMETERS["large"]],
        PARAMETERS["large"],
    ),
}


def parse(texts: Sequence[str]) -> list[Shape]:
    """Reads `--shapes`: sizes with `x` between them, then perhaps `:` and a number of copies."""
    counted: list[tuple[Shape, int]] = []
    for text in texts:
        number = r"\s*[1-9][0-9]{0,11}\s*"
        match = re.fullmatch(
            rf"({number}(?:[x*\u00d7]{number}){{0,7}})(?::({number}))?", text.lower()
        )
        if match is None:
            raise ValueError(f"{text!r} is not a shape such as 1024, 4096x1024 or 4096x1024:12")
        counted.append((tuple(map(int, re.findall(r"\d+", match[1]))), int(match[2] or 1)))
    values = sum(math.prod(shape) * copies for shape, copies in counted)
    if sum(copies for _, copies in counted) > _MAX_TENSORS or values > _MAX_VALUES:
        raise ValueError("The shapes may have at most a million tensors and 2^36 values")
    return [shape for shape, copies in counted for _ in range(copies)]


# Sequences, length, heads and head size. The last is OpenFold's.
EVOFORMER: list[Shape] = [
    (128, 256, 8, 32),
    (384, 384, 4, 32),
    (512, 384, 8, 32),
    (256, 256, 4, 16),
]
SMALL_ATTENTION: Shape = (4, 64, 4, 32)
# Batch, heads, length and head size.
BLOCK_SPARSE: list[Shape] = [(4, 16, 8192, 64)]
# Batch, length, heads and head size.
FLASH: list[Shape] = [(4, 4096, 32, 64), (4, 4096, 16, 128)]
# These make 16,384 tokens, which are also taken as one sequence under the window.
PACKED_LENGTHS, WINDOW = [1900, 310, 4096, 777, 2500, 96, 3333, 1200, 540, 1632], 1024
SOFTCAP = 50.0  # Gemma 2 has this one.
# Batch, keys, key heads and head size, for one new token.
DECODING: list[Shape] = [(1, 32768, 8, 128), (32, 4096, 8, 128)]
DECODING_HEADS, PAGE_SIZE = 32, 256
# Output and input features.
WEIGHTS: list[Shape] = [(8192, 8192), (28672, 8192)]

GPT2_LARGE = {"n_embd": 1280, "n_head": 20, "n_layer": 36}
GENERATION_BATCHES, PROMPT_TOKENS, NEW_TOKENS = [1, 16], 128, 128
# Batch, length and width.
BERT_LARGE: list[Shape] = [(64, 128, 1024), (16, 512, 1024)]
BERT_HEAD_SIZE = 64

# Tokens and classes; then tokens, features and classes.
LOGITS: list[Shape] = [(4096, 128256), (8192, 50257)]
HEAD: list[Shape] = [(8192, 2048, 128256)]
# Batch, tokens, heads and head size. There is a key head for every four heads.
ROPE: list[Shape] = [(4, 2048, 32, 64), (8, 4096, 32, 128)]
SQUARE_WEIGHTS: list[Shape] = [(4096, 4096)] * 48

# Experts, inputs and outputs: OLMoE's two projections, and a wider one.
EXPERTS: list[Shape] = [(64, 2048, 1024), (64, 1024, 2048), (64, 2048, 1536)]
ROWS_OF_AN_EXPERT = [1, 64, 512]
ROUTED_TOKENS: list[Shape] = [(64, 2048), (4096, 2048)]

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
# FastGen's prompts have every length in this range, in a shuffled order.
PROMPT_LENGTHS, TOKENS_IN_PUT = range(16, 16 + 64 * 8, 8), 2048
# Batch and tokens.
STEP_BATCH, LORA_BATCH, LORA_RANK = (4, 2048), (1, 512), 16
