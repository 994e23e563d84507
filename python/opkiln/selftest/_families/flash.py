"""Every kernel of flash attention, with and without a KV cache, against the formula in float64."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from opkiln import _placement
from opkiln._core import kernel
from opkiln.ops import _flash
from opkiln.selftest._check import Check, Checks

_CAUSAL = None, 0
_RESULTS = "output", "query_grad", "key_grad", "value_grad", "mask_grad", "sink_grad"
_SOFTCAP, _PAGE = 4.0, 16
_TALL_KERNEL = "attention_warpgroup_tall_forward_float16_64"


def _scores(query: Tensor, key: Tensor) -> Tensor:
    """There is one head of keys, which all the heads of queries share."""
    return torch.einsum("bqhd,bkd->bhqk", query, key[:, :, 0]) / math.sqrt(query.size(-1))


def _causal(scores: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
    queries, keys = scores.shape[2:]
    weights = scores.exp().tril(keys - queries)
    sums = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("bhqk,bkd->bqhd", weights / sums, value[:, :, 0])


def _check(name: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Check:
    """Allows for the softmax weights and their gradients being rounded before each matmul."""
    slack = 2 * torch.finfo(dtype).eps * expected.abs().max().item()
    return Check(name, actual.detach(), expected.detach(), slack)


def _both_ways(
    device: torch.device,
    case: str,
    functions: tuple[Callable[..., Tensor], Callable[..., Tensor]],
    inputs: list[Tensor],
) -> Checks:
    """`functions` has ours and the formula."""
    ours = [each.to(device, copy=True).requires_grad_() for each in inputs]
    exact = [each.double().requires_grad_() for each in inputs]
    # With a gradient that leans towards the output, the terms of a sink's gradient do not cancel.
    grad = functions[1](*exact).detach().add(0.3 * torch.randn(inputs[0].shape)).to(inputs[0].dtype)
    results = []
    for function, leaves in zip(functions, (ours, exact), strict=True):
        output = function(*leaves)
        results.append([output, *torch.autograd.grad(output, leaves, grad.to(output))])
    for name, actual, expected in zip(_RESULTS, *results, strict=False):
        yield _check(f"flash attention's {name}, {case}", actual, expected, grad.dtype)


def _heads(queries: int, heads: int, keys: int, size: int, dtype: torch.dtype) -> list[Tensor]:
    shapes = (1, queries, heads, size), (1, keys, 1, size), (1, keys, 1, size)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def _with_options(device: torch.device, size: int, dtype: torch.dtype) -> Checks:
    def ours(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor) -> Tensor:
        return _flash.attention(
            query, key, value, window=_CAUSAL, mask=mask, sinks=sinks, softcap=_SOFTCAP
        )[0]

    def formula(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor) -> Tensor:
        return _causal(_SOFTCAP * (_scores(query, key) / _SOFTCAP).tanh() + mask, value, sinks)

    inputs = [*_heads(20, 1, 30, size, dtype), torch.randn(20, 30).to(dtype), torch.ones(1)]
    yield from _both_ways(device, f"options, heads of {size} in {dtype}", (ours, formula), inputs)


def _plain(device: torch.device, size: int, dtype: torch.dtype) -> Checks:
    """Some GPUs have kernels of their own for such a call, and Hopper others for longer ones."""

    def ours(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _flash.attention(query, key, value, window=_CAUSAL)[0]

    def formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _causal(_scores(query, key), value)

    for queries in 20, 66:
        case, inputs = f"{queries} x {size} in {dtype}", _heads(queries, 1, 70, size, dtype)
        yield from _both_ways(device, case, (ours, formula), inputs)


def _tall(device: torch.device, size: int, dtype: torch.dtype) -> Checks:
    """Hopper has one more forward pass, for long sequences that fill the GPU."""
    place = _placement.placement(torch.zeros(1).to(device, copy=True))
    if place is None or not kernel.is_built_for(place.device, "attention", _TALL_KERNEL):
        return
    # Two heads of queries are checked, and their copies make up the number.
    query, key, value = inputs = _heads(1024, 2, 70, size, dtype)
    shape = (place.device.processors + 1) // 2, -1, -1, -1
    actual, _ = _flash.attention(*(each.to(device, copy=True).expand(shape) for each in inputs))
    expected = _scores(query.double(), key.double()).softmax(-1) @ value[0, :, 0].double()
    yield _check(f"tall panels in {dtype}", actual, expected.transpose(1, 2).expand(shape), dtype)


def _cached(device: torch.device, size: int, dtype: torch.dtype) -> Checks:
    """Appends a token to pages in reverse order, and splits the keys between two blocks."""
    pages, length = 5, 70
    query, *caches = _heads(1, 2, pages * _PAGE, size, dtype)
    new = [torch.randn(1, 1, 1, size).to(dtype) for _ in caches]
    pools = [each.view(pages, _PAGE, 1, size).flip(0).to(device, copy=True) for each in caches]
    # Turning each pair by a right angle takes no rounding.
    cos, sin = (torch.full((pages * _PAGE, size // 2), each) for each in (0.0, 1.0))
    actual, _ = _flash.attend_to_cache(
        query.to(device, copy=True),
        *pools,
        key=new[0].to(device, copy=True),
        value=new[1].to(device, copy=True),
        cos=cos.to(device, copy=True),
        sin=sin.to(device, copy=True),
        is_interleaved=False,
        lengths=torch.tensor([length]).int().to(device, copy=True),
        block_table=torch.arange(pages).flip(0)[None].int().to(device, copy=True),
        splits=2,
    )
    query, new[0] = (
        torch.cat([-each[..., size // 2 :], each[..., : size // 2]], -1) for each in (query, new[0])
    )
    case = f"heads of {size} in {dtype}"
    for name, pool, cache, row in zip(("keys", "values"), pools, caches, new, strict=True):
        cache[:, length] = row[:, 0]
        yield Check(f"the cached {name}, {case}", pool, cache.view(pool.shape).flip(0).double())
    key, value = (each[:, : length + 1].double() for each in caches)
    expected = _causal(_scores(query.double(), key), value)
    yield _check(f"attention to a cache, {case}", actual, expected, dtype)


def flash(device: torch.device) -> Checks:
    cases = [
        (_with_options, (16, 32, 64, 128, 256)),
        (_plain, (64, 128)),
        (_tall, (64,)),
        (_cached, (64, 128, 256)),
    ]
    for checks, sizes in cases:
        for dtype, size in itertools.product([torch.float16, torch.bfloat16], sizes):
            yield from checks(device, size, dtype)
