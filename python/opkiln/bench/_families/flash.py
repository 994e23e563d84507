"""Flash attention, dense, packed, windowed, capped and cached, beside torch's fused kernels."""

import functools
import importlib
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from opkiln import ops
from opkiln.bench import _op_benchmark, _workloads
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._results import Comparison
from opkiln.bench._settings import Settings
from opkiln.bench._workloads import Shape
from opkiln.ops import _flash

ON_GPU = ["flash", "flash-packed", "flash-decode"]

_ATEN = torch.ops.aten
_DTYPES = "bfloat16", "float16"
_TILE = 64  # Needed work is counted in tiles of so many queries and keys.
_ROWS = 1024  # The formula takes so many queries at a time, as all the scores would not fit.
_BOTH_PASSES = 3.5  # The backward pass has five products, and the forward pass two.

# Takes the positions of queries and of keys to whether the one sees the other.
Sees = Callable[[Tensor, Tensor], Tensor]


def _capped(softcap: float, scores: Tensor) -> Tensor:
    return softcap * torch.tanh(scores / softcap) if softcap else scores


def _formula(
    sees: Sees | None, softcap: float, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """The tensors are `[batch, length, heads, size]`."""
    positions = torch.arange(key.size(1), device=key.device)

    def part(rows: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = _capped(softcap, query * query.size(-1) ** -0.5 @ key.mT)
        if sees is not None:
            scores = scores.masked_fill(~sees(rows[:, None], positions), -torch.inf)
        return scores.softmax(-1) @ value

    def head(query: Tensor, *others: Tensor) -> Tensor:
        parts = zip(positions.split(_ROWS), query.split(_ROWS, 1), strict=True)
        return torch.cat([checkpoint(part, *x, *others, use_reentrant=False) for x in parts], 1)

    return torch.stack([*map(head, query.unbind(2), key.unbind(2), value.unbind(2))], 2)


def _heads_first(function: Callable[..., Tensor], **options: bool) -> Contender:
    """Hands `function` transposed views, as a model does."""

    def finish(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
        return [x.transpose(1, 2) for x in ([results] if isinstance(results, Tensor) else results)]

    return Contender(
        functools.partial(function, **options),
        prepare=lambda *inputs: [each.transpose(1, 2) for each in inputs],
        finish=finish,
    )


def _torchs(backend: SDPBackend, *inputs: Any, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(*inputs, **options)


def _peers(**options: bool) -> dict[str, Contender]:
    backends = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION}
    if torch.version.cuda:
        backends["cuDNN"] = SDPBackend.CUDNN_ATTENTION
    return {
        name: _heads_first(functools.partial(_torchs, backend), **options)
        for name, backend in backends.items()
    }


def _training(
    name: str, sees: Sees | None, contenders: dict[str, Contender], softcap: float = 0.0
) -> OpBenchmark:
    formula = functools.partial(_formula, sees, softcap)
    return OpBenchmark(name, lambda shape: [shape] * 3, formula, None, contenders, is_short=False)


def _both_ways(
    settings: Settings, forward: OpBenchmark, shape: Shape, dtype: torch.dtype, pairs: float
) -> Generator[Comparison | str, None, list[float]]:
    """Returns opkiln's two rates. `pairs` counts one head's queries and keys that meet."""
    ours = []
    for benchmark, passes in (
        (forward, 1),
        (_op_benchmark.with_backward(forward, None), _BOTH_PASSES),
    ):
        operations = passes * 4 * pairs * shape[2] * shape[3]
        for outcome in _op_benchmark.run(settings, benchmark, shape, dtype):
            yield outcome
            if isinstance(outcome, Comparison):
                rates = {
                    each.contender: operations / (each.on_gpu or each.in_a_loop) / 1e9
                    for each in outcome.timings
                }
                listed = ", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items())
                yield f"{outcome.work}, TFLOP/s on the GPU: {listed}."
                ours.append(next(iter(rates.values())))
    return ours


def flash(settings: Settings) -> Outcomes:
    dtypes = _op_benchmark.first_chosen(settings, *_DTYPES)
    for dtype, shape, is_causal in itertools.product(dtypes, _workloads.FLASH, (False, True)):
        ours = _heads_first(ops.scaled_dot_product_attention, is_causal=is_causal)
        contenders = {"opkiln.ops": ours} | _peers(is_causal=is_causal)
        name, sees, share = ("causal", torch.ge, 0.5) if is_causal else ("full", None, 1.0)
        pairs = share * shape[0] * shape[1] ** 2
        yield from _both_ways(settings, _training(name, sees, contenders), shape, dtype, pairs)


def _needed_pairs(lengths: Sequence[int], window: int | None = None) -> int:
    """Counts the whole of each tile in which a causal query sees a key."""
    tiles = 0
    for length in lengths:
        for first in range(0, length, _TILE):
            earliest = 0 if window is None else max(first - window + 1, 0)
            tiles += first // _TILE - earliest // _TILE + 1
    return tiles * _TILE**2


def _flex(sees: Sees, softcap: float) -> Contender:
    @functools.cache
    def prepared(length: int, device: torch.device) -> Callable[..., Any]:
        """Runs at the first call, so that a failure costs only this peer's row."""
        flex = importlib.import_module("torch.nn.attention.flex_attention")
        mask = flex.create_block_mask(lambda b, h, i, j: sees(i, j), 1, 1, length, length, device)
        cap = (lambda score, b, h, i, j: _capped(softcap, score)) if softcap else None
        torch.compiler.reset()
        compiled = torch.compile(flex.flex_attention, dynamic=False)
        return functools.partial(compiled, score_mod=cap, block_mask=mask)

    return _heads_first(lambda *inputs: prepared(inputs[0].size(2), inputs[0].device)(*inputs))


def _causal(
    name: str,
    sees: Sees,
    peers: dict[str, Contender] | None,
    left: int | None = None,
    **options: Any,
) -> OpBenchmark:
    """FlexAttention joins the peers, unless those are None."""

    def ours(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _flash.attention(query, key, value, window=(left, 0), **options)[0]

    softcap = options.get("softcap", 0.0)
    peers = {} if peers is None else peers | {"FlexAttention": _flex(sees, softcap)}
    return _training(name, sees, {"opkiln": Contender(ours)} | peers, softcap)


def _packed(lengths: Sequence[int], device: torch.device) -> OpBenchmark:
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    firsts = offsets[:-1].repeat_interleave(offsets.diff())
    sequences = offsets, offsets, max(lengths), max(lengths)

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        return (firsts[queries] <= keys) & (keys <= queries)

    # torch's public function takes no offsets, so these call its back ends' own ops.
    def flash(*inputs: Tensor) -> Any:
        return _ATEN._flash_attention_forward(*inputs, *sequences, 0.0, True, False)[0]

    def cudnn(*inputs: Tensor) -> Any:
        needs_lse = inputs[0].requires_grad
        return _ATEN._cudnn_attention_forward(*inputs, None, *sequences, needs_lse, 0.0, True)[0]

    backends = {"FlashAttention-2": flash} | ({"cuDNN": cudnn} if torch.version.cuda else {})
    peers = {
        name: Contender(call, prepare=lambda *inputs: [each[0] for each in inputs])
        for name, call in backends.items()
    }
    return _causal("packed", sees, peers, query_offsets=offsets, key_offsets=offsets)


def _windowed(window: int) -> OpBenchmark:
    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        return (queries - window < keys) & (keys <= queries)

    def flash(*inputs: Tensor) -> Any:
        sequences = None, None, inputs[0].size(1), inputs[0].size(1)
        sides = {"window_size_left": window - 1, "window_size_right": 0}
        return _ATEN._flash_attention_forward(*inputs, *sequences, 0.0, True, False, **sides)[0]

    return _causal(f"window {window}", sees, {"FlashAttention-2": Contender(flash)}, window - 1)


def flash_packed(settings: Settings) -> Outcomes:
    """Each dense shape's tokens are also packed, put under a window, and given a soft cap."""
    lengths, window, softcap = _workloads.PACKED_LENGTHS, _workloads.WINDOW, _workloads.SOFTCAP
    dtypes = _op_benchmark.first_chosen(settings, *_DTYPES)
    for dtype, shape in itertools.product(dtypes, _workloads.FLASH):
        dense, row = _needed_pairs([shape[1]] * shape[0]), (1, sum(lengths), *shape[2:])
        unpacked = _causal("unpacked", torch.ge, None)
        causal = yield from _both_ways(settings, unpacked, shape, dtype, dense)
        for benchmark, tokens, pairs in [
            (_packed(lengths, settings.gpu.device), row, _needed_pairs(lengths)),
            (_windowed(window), row, _needed_pairs([sum(lengths)], window)),
            (_causal(f"soft cap {softcap:g}", torch.ge, {}, softcap=softcap), shape, dense),
        ]:
            rates = yield from _both_ways(settings, benchmark, tokens, dtype, pairs)
            forward, both = (rate / whole for rate, whole in zip(rates, causal, strict=True))
            yield (
                f"{benchmark.name}, heads of {shape[3]}: {forward:.0%} of the causal rate, and "
                f"{both:.0%} with backward, counting the needed tiles of {_TILE} x {_TILE}."
            )


def _cached(page_size: int | None) -> Contender:
    def prepare(query: Tensor, *caches: Tensor) -> Sequence[Any]:
        batch, keys, *_ = caches[0].shape
        lengths = query.new_full((batch,), keys, dtype=torch.int32)
        if page_size is None:
            return query, *caches, lengths, None
        order = torch.randperm(batch * keys // page_size, device=query.device)
        pools = [each.view(-1, page_size, *each.shape[2:])[order] for each in caches]
        return query, *pools, lengths, order.argsort().view(batch, -1).int()

    def call(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, table: Tensor) -> Tensor:
        return _flash.attend_to_cache(query, key, value, lengths=lengths, block_table=table)[0]

    return Contender(call, prepare)


def flash_decode(settings: Settings) -> Outcomes:
    """The workload's shape is that of the keys."""

    def inputs(shape: Shape) -> list[Shape]:
        return [(shape[0], 1, _workloads.DECODING_HEADS, shape[3]), shape, shape]

    def formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        groups = query.view(len(query), key.size(2), -1, query.size(3))
        scores = torch.einsum("bhgd,bkhd->bhgk", groups, key) * query.size(3) ** -0.5
        return torch.einsum("bhgk,bkhd->bhgd", scores.softmax(-1), value).reshape(query.shape)

    contenders = {
        "opkiln.ops": _heads_first(ops.scaled_dot_product_attention, enable_gqa=True),
        "opkiln, dense cache": _cached(None),
        "opkiln, paged cache": _cached(_workloads.PAGE_SIZE),
    } | _peers(enable_gqa=True)
    benchmark = OpBenchmark("decode", inputs, formula, lambda size: 2 * size, contenders)
    for dtype in _op_benchmark.first_chosen(settings, *_DTYPES):
        for shape in _workloads.DECODING:
            yield from _op_benchmark.run(settings, benchmark, shape, dtype)
