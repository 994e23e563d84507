"""What to run for a kernel's counts: one launch, long enough for its main loop to dominate."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

import opkiln.nn
import opkiln.optim
from opkiln import ops
from opkiln.ops import _decode
from opkiln.selftest import _rows
from tests.mock_device import selftest

_LENGTH, _CACHED, _ROWS, _WIDTH, _PARAMETERS = 1024, 4096, 32, 4096, 1 << 17
_FP6_TOKENS, _FP6_CHANNELS, _FP6_FEATURES = 16, 64, 8192
_OPTIMIZERS = {
    "adagrad": opkiln.optim.Adagrad,
    "adam": opkiln.optim.AdamW,
    "lamb": opkiln.optim.Lamb,
    "lion": opkiln.optim.Lion,
}


class Workload(NamedTuple):
    description: str
    run: Callable[[], object]
    # The 16x16x16 products in the kernel's launch, which cannot be counted without matrix cores.
    products: int = 0


def _random(dtype: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape).to(getattr(torch, dtype)).requires_grad_()


def _attention(direction: str, dtype: str, head_size: str) -> Workload:
    size = int(head_size)

    def run() -> None:
        query, key, value = (_random(dtype, 1, 1, _LENGTH, size) for _ in "qkv")
        bias = _random(dtype, _LENGTH, _LENGTH) if direction == "pair_grads" else None
        output = ops.scaled_dot_product_attention(query, key, value, bias)
        if direction != "forward":
            output.backward(torch.randn_like(output))

    # Blocks that share a head of 256 each compute its scores, which count once here.
    gemms = {"forward": 2, "query_grads": 3, "key_grads": 4, "pair_grads": 2}
    products = gemms[direction] * _LENGTH**2 * size // 16**3
    return Workload(f"one head, {_LENGTH:,} queries and keys", run, products)


def _fp6(dtype: str) -> Workload:
    def run() -> None:
        layer = opkiln.nn.FP6Linear.from_linear(torch.nn.Linear(_FP6_FEATURES, _FP6_CHANNELS))
        layer(_random(dtype, _FP6_TOKENS, _FP6_FEATURES))

    description = f"{_FP6_TOKENS} tokens, {_FP6_CHANNELS} x {_FP6_FEATURES:,} weights"
    return Workload(description, run, _FP6_TOKENS * _FP6_CHANNELS * _FP6_FEATURES // 16**3)


def _one_token(dtype: str) -> Workload:
    @torch.no_grad()
    def run() -> None:
        token, heads = _random(dtype, 1, 1, 3 * 128), _decode.AttentionConfig(1, 1, 128**-0.5)
        past = _decode.KVCache(*_random(dtype, 2, 1, 1, _CACHED, 128))
        cache = _decode.extend_cache(past, token, heads.cache_shape(token), _CACHED + 1)
        _decode.attend(token, heads, None, None, cache)

    return Workload(f"one head of 128, {_CACHED:,} cached keys", run)


def _on_rows(name: str, dtype: str) -> Workload:
    def run() -> None:
        x, weight = _random(dtype, _ROWS, _WIDTH), _random(dtype, _WIDTH)
        if name == "softmax":
            output = ops.softmax(x, -1)
        else:
            output = (ops.layer_norm if name == "layer_norm" else ops.rms_norm)(x, _WIDTH, weight)
        output.backward(torch.randn_like(output))

    return Workload(f"{_ROWS} rows of {_WIDTH:,}", run)


def _step(name: str, dtype: str) -> Workload:
    def run() -> None:
        parameter = _random(dtype, _PARAMETERS)
        parameter.grad = torch.randn_like(parameter)
        _OPTIMIZERS[name]([parameter]).step()

    return Workload(f"one tensor of {_PARAMETERS:,}", run)


_DTYPE = r"(b?float\d\d)"
_BY_KERNEL: dict[str, Callable[..., Workload]] = {
    rf"attention_(forward|\w+_grads)_{_DTYPE}_(\d+)": _attention,
    rf"fp6_linear_{_DTYPE}": _fp6,
    rf"decode_{_DTYPE}": _one_token,
    rf"(norm|rms_norm|layer_norm|softmax)(?:_backward)?_{_DTYPE}": _on_rows,
    rf"({'|'.join(_OPTIMIZERS)})(?:_moments|_apply)?_{_DTYPE}(?:_state_float32)?": _step,
}


def candidates(family: str, kernel: str) -> Iterator[Workload]:
    """Yields what may launch the kernel, the best first. The self-test launches every one."""
    for pattern, workload in _BY_KERNEL.items():
        if match := re.fullmatch(pattern, kernel):
            yield workload(*match.groups())
    for row in sorted(_rows.families(), key=lambda each: each != family):
        description = f"the self-test's {row} row, whose shapes are small"
        yield Workload(description, functools.partial(selftest.errors_of, row))
