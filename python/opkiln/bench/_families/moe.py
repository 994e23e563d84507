"""A mixture's routing, scatter and gather together, beside torch's. The experts do nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln._core.planning import planned
from opkiln.bench import _op_benchmark, _workloads
from opkiln.bench._harness import Outcomes
from opkiln.bench._op_benchmark import Contender, OpBenchmark
from opkiln.bench._settings import Settings
from opkiln.ops import _moe

ON_GPU = ["routing"]

_EXPERTS, _TOP_K = 64, 8
_ROUTE, _SCATTER, _GATHER = planned(_moe.route), planned(_moe.scatter), planned(_moe.gather)


def _with_buffers(tokens: Tensor, logits: Tensor) -> Sequence[Any]:
    count, width = tokens.shape
    counts = tokens.new_zeros(_EXPERTS, dtype=torch.int32)
    choices = [counts.new_empty(count, _TOP_K) for _ in range(3)]
    integers = counts.new_tensor([count]), counts, counts.long(), *choices
    floats = choices[0].float(), tokens.new_empty(count * _TOP_K, width), torch.empty_like(tokens)
    return tokens, logits, integers, floats


def _ours(
    tokens: Tensor, logits: Tensor, integers: Sequence[Tensor], floats: Sequence[Tensor]
) -> Tensor:
    token_count, counts, ends, assignments, offsets, slots = integers
    scores, by_expert, output = floats
    _ROUTE(logits, token_count, counts, scores, assignments, offsets)
    _SCATTER(tokens, counts, assignments, offsets, by_expert, ends, slots)
    _GATHER(by_expert, scores, slots, False, output, counts)
    return output


def _with_torch(tokens: Tensor, logits: Tensor) -> Tensor:
    scores, assignments = logits.softmax(1, dtype=torch.float32).topk(_TOP_K)
    order = assignments.flatten().argsort(stable=True)
    by_expert = tokens.index_select(0, order // _TOP_K)
    slots = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=order.device)
    )
    return torch.nn.functional.embedding_bag(
        slots.view(-1, _TOP_K), by_expert, per_sample_weights=scores.to(tokens.dtype), mode="sum"
    )


def routing(settings: Settings) -> Outcomes:
    benchmark = OpBenchmark(
        f"top {_TOP_K} of {_EXPERTS} experts",
        lambda shape: [shape, (shape[0], _EXPERTS)],
        lambda tokens, logits: tokens * logits.softmax(1).topk(_TOP_K).values.sum(1, keepdim=True),
        lambda size: size * 2 * (1 + _TOP_K),
        {"opkiln": Contender(_ours, _with_buffers), "torch": Contender(_with_torch)},
    )
    for dtype in _op_benchmark.first_chosen(settings, "bfloat16", "float16"):
        for shape in _workloads.ROUTED_TOKENS:
            yield from _op_benchmark.run(settings, benchmark, shape, dtype)
