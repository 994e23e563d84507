"""Evoformer attention and block-sparse attention, beside torch's and DeepSpeed's."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from opkiln import ops
from opkiln.bench import _op_benchmark, _peers, _workloads
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._settings import Settings
from opkiln.bench._workloads import Shape
from opkiln.deepspeed._hook import serving

ON_GPU = ["evoformer", "small-attention", "block-sparse"]

_DTYPES = "bfloat16", "float16"
_BLOCK, _DENSITY = 64, 0.1


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, *biases: Tensor) -> Tensor:
    scores = sum(biases, query * query.size(-1) ** -0.5 @ key.mT)
    return scores.softmax(-1) @ value


def _head_by_head(
    query: Tensor, key: Tensor, value: Tensor, biases: Callable[[int], Any]
) -> Tensor:
    """Applies the formula to one head at a time, as all the float64 scores would not fit."""

    def one(head: int, *tensors: Tensor) -> Tensor:
        return _plain_attention(*(each[:, head] for each in tensors), *biases(head))

    heads = range(query.size(1))
    outputs = [checkpoint(one, head, query, key, value, use_reentrant=False) for head in heads]
    return torch.stack(outputs, dim=1)


def _by_sequence(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Adapts a function of [sequences, heads, length, head_size] to Evoformer's layout."""

    def call(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, pair: Tensor) -> Tensor:
        heads = (each.squeeze(0).transpose(1, 2) for each in (query, key, value))
        return function(*heads, mask.squeeze(0), pair.squeeze(0)).transpose(1, 2).unsqueeze(0)

    return call


def _deepspeeds(module: Any) -> Callable[..., Tensor]:
    front_end = importlib.import_module("deepspeed.ops.deepspeed4science.evoformer_attn")

    def call(query: Tensor, key: Tensor, value: Tensor, *biases: Tensor) -> Any:
        return front_end.DS4Sci_EvoformerAttention(query, key, value, list(biases))

    if isinstance(module, serving.ServedOp):
        return call
    vars(front_end)["kernel_"] = module
    return serving.left_to_deepspeed("evoformer_attn")(call)


def _evoformer_inputs(shape: Shape) -> list[Shape]:
    sequences, length, heads, _ = shape
    return [*[(1, *shape)] * 3, (1, sequences, 1, 1, length), (1, 1, heads, length, length)]


def _evoformer_benchmark() -> OpBenchmark:
    def formula(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, pair: Tensor) -> Tensor:
        return _head_by_head(query, key, value, lambda head: (mask[:, 0], pair[:, head]))

    def fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, pair: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(query, key, value, mask + pair)

    def ours(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, pair: Tensor) -> Tensor:
        return ops.evoformer_attention(query, key, value, mask_bias=mask, pair_bias=pair)

    contenders = {"opkiln.ops": Contender(ours), "torch": Contender(_by_sequence(fused))}
    return OpBenchmark("Evoformer", _evoformer_inputs, _by_sequence(formula), None, contenders)


def evoformer(settings: Settings) -> Outcomes:
    notes: list[str] = []
    forward = _evoformer_benchmark()
    forward.contenders["plain formula"] = Contender(_by_sequence(_plain_attention))
    for name, module in _peers.modules(settings, "evoformer_attn", notes).items():
        forward.contenders[name] = Contender(_deepspeeds(module))
    benchmark = _op_benchmark.with_backward(forward, None)._replace(
        is_short=False, notes_memory=True
    )
    for dtype in _op_benchmark.first_chosen(settings, *_DTYPES):
        for shape in _workloads.EVOFORMER:
            yield from _op_benchmark.run(settings, benchmark, shape, dtype)
    yield from notes


def _unbiased_benchmark() -> OpBenchmark:
    """torch is handed views in its own layout, so that neither contender pays for the other's."""

    def by_head(*tensors: Tensor) -> list[Tensor]:
        return [each[0].transpose(1, 2) for each in tensors]

    def formula(*tensors: Tensor) -> Tensor:
        return _plain_attention(*by_head(*tensors)).transpose(1, 2)[None]

    contenders = {
        "opkiln.ops": Contender(ops.evoformer_attention),
        "torch": Contender(
            functional.scaled_dot_product_attention,
            prepare=by_head,
            finish=lambda grads: [each.transpose(1, 2) for each in grads],
        ),
    }
    return OpBenchmark("attention", lambda shape: [(1, *shape)] * 3, formula, None, contenders)


def small_attention(settings: Settings) -> Outcomes:
    for dtype in _op_benchmark.first_chosen(settings, *_DTYPES):
        for forward in (_unbiased_benchmark(), _evoformer_benchmark()):
            benchmark = _op_benchmark.with_backward_over_floor(forward)
            yield from _op_benchmark.run(settings, benchmark, _workloads.SMALL_ATTENTION, dtype)


def _random_layout(heads: int, blocks: int, device: torch.device) -> Tensor:
    """Each block of queries sees its own keys, and as many others as every other block does."""
    ranks = torch.rand(heads, blocks, blocks, generator=torch.Generator().manual_seed(0))
    chosen = (ranks + torch.eye(blocks)).topk(max(round(_DENSITY * blocks), 1)).indices
    return torch.zeros(ranks.shape, dtype=torch.bool).scatter_(-1, chosen, True).to(device)


def _flex(layout: Tensor) -> Contender:
    @functools.cache
    def prepared() -> Callable[..., Any]:
        """Runs at the first call, so that a failure costs only this peer's row."""
        flex = importlib.import_module("torch.nn.attention.flex_attention")
        counts = layout.sum(-1, dtype=torch.int32)[None]
        indices = layout.int().argsort(descending=True, stable=True).int()[None]
        # The blocks are passed as full ones, to which no mask function is applied.
        mask = flex.BlockMask.from_kv_blocks(0 * counts, indices, counts, indices.clone(), _BLOCK)
        # FlexAttention's default tiles are larger than these blocks, so it must autotune.
        compiled = torch.compile(
            flex.flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs"
        )
        return functools.partial(compiled, block_mask=mask)

    return Contender(lambda *inputs: prepared()(*inputs))


def _block_sparse(shape: Shape, device: torch.device) -> OpBenchmark:
    layout = _random_layout(shape[1], shape[2] // _BLOCK, device)

    def left_out(head: int) -> list[Tensor]:
        bias = torch.where(layout[head], 0.0, -torch.inf)
        return [bias.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)]

    contenders = {
        "opkiln.ops": Contender(
            functools.partial(ops.block_sparse_attention, layout=layout, block_size=_BLOCK)
        ),
        "FlexAttention": _flex(layout),
        "torch, dense": Contender(
            functional.scaled_dot_product_attention,
            formula=functools.partial(_head_by_head, biases=lambda head: []),
        ),
    }
    formula = functools.partial(_head_by_head, biases=left_out)
    return OpBenchmark(
        "sparse", lambda shape: [shape] * 3, formula, None, contenders, is_short=False
    )


def block_sparse(settings: Settings) -> Outcomes:
    for dtype in _op_benchmark.first_chosen(settings, *_DTYPES):
        for shape in _workloads.BLOCK_SPARSE:
            forward = _block_sparse(shape, settings.gpu.device)
            for benchmark in (forward, _op_benchmark.with_backward(forward, None)):
                yield from _op_benchmark.run(settings, benchmark, shape, dtype)
