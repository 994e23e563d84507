"""The quantizers beside DeepSpeed's. A group is a row of the workload."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opkiln import ops
from opkiln.bench import _op_benchmark, _peers
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._settings import Settings
from opkiln.ops._quantize import FLOAT_FORMATS

ON_GPU = ["integers", "floats"]

# Each is the format's relative error on normally distributed values, with a little room.
_TOLERANCES = {"int8": 0.015, "int4": 0.2, "e4m7": 0.003, "e4m3": 0.04}
_TOLERANCES |= {"e5m2": 0.07, "e3m2": 0.07, "e2m1": 0.3}

# DeepSpeed's kernels give each block several rows, and the last block does not stop at the last
# row. Its reads and writes stay within this many elements of the end of a tensor.
_OVERRUN = 2**15

Codec = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def _empty_with_room(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(math.prod(shape) + _OVERRUN, dtype=dtype, device=device)
    return tensor.resize_(shape)  # A tensor that shrinks keeps its memory.


def _copy_with_room(x: Tensor) -> Tensor:
    return _empty_with_room(x.shape, x.dtype, x.device).copy_(x)


def both_ways(format: str, bits: int, codecs: dict[str, Codec]) -> Iterator[OpBenchmark]:
    """Each contender's decoder checks its encoder, and is timed on codes in the same layout."""
    codecs = {"opkiln.ops": (lambda x: ops.quantize(x, format), ops.dequantize)} | codecs
    encoders = {
        name: Contender(encode, lambda x: [_copy_with_room(x)], finish=decode)
        for name, (encode, decode) in codecs.items()
    }
    # DeepSpeed's float decoder takes wider rows than its encoder, so its codes come from our op.
    sources = {name: encode for name, (encode, _) in codecs.items()}
    if "DeepSpeed" in sources:
        sources["DeepSpeed"] = sources["DeepSpeed on opkiln"]
    decoders = {
        name: Contender(decode, lambda x, encode=sources[name]: [encode(x)])
        for name, (_, decode) in codecs.items()
    }
    for verb, contenders in (("quantize", encoders), ("dequantize", decoders)):
        yield OpBenchmark(
            f"{verb} {format}",
            lambda shape: [shape],
            lambda x: x,
            lambda size: size + bits / 8,
            contenders,
            _TOLERANCES[format],
        )


def _integer_codec(module: Any, bits: int) -> Codec:
    def decode(stored: list[Tensor]) -> Any:
        return module.dequantize(*stored, stored[1].size(0), bits, module.Symmetric)

    return lambda x: module.quantize(x, x.size(0), bits, module.Symmetric), decode


def integer_benchmarks(settings: Settings, notes: list[str]) -> Iterator[OpBenchmark]:
    modules = _peers.modules(settings, "quantizer", notes)
    for bits in (8, 4):
        codecs = {name: _integer_codec(module, bits) for name, module in modules.items()}
        yield from both_ways(f"int{bits}", bits, codecs)


def integers(settings: Settings) -> Outcomes:
    notes: list[str] = []
    for benchmark in integer_benchmarks(settings, notes):
        # DeepSpeed's own op reads every dtype as float16.
        yield from _op_benchmark.on_each_matrix(settings, benchmark, "float16")
    yield from notes


def _float_codec(module: Any, name: str) -> Codec:
    format = FLOAT_FORMATS[name]

    def encode(x: Tensor) -> tuple[Tensor, Tensor]:
        rows, width = x.shape
        stored = _empty_with_room((rows, (width * format.bits + 7) // 8 + 4), torch.uint8, x.device)
        return module.quantize(stored, x, width, False, format.bits, format.mantissa_bits), x

    def decode(encoded: tuple[Tensor, Tensor]) -> Tensor:
        stored, like = encoded
        values = torch.empty_like(like)
        module.dequantize(values, stored, like.size(1), format.mantissa_bits, format.exponent_bits)
        return values

    return encode, decode


def float_benchmarks(settings: Settings, notes: list[str]) -> Iterator[OpBenchmark]:
    modules = _peers.modules(settings, "fp_quantizer", notes)
    for format in ("e4m7", "e4m3", "e3m2", "e2m1"):  # e5m2 runs the kernels of e4m3.
        codecs = {name: _float_codec(module, format) for name, module in modules.items()}
        yield from both_ways(format, FLOAT_FORMATS[format].bits, codecs)


def floats(settings: Settings) -> Outcomes:
    notes: list[str] = []
    for benchmark in float_benchmarks(settings, notes):
        yield from _op_benchmark.on_each_matrix(settings, benchmark, "bfloat16", "float16")
    yield from notes
