"""A mixture's routing, scatter and gather, around experts that each multiply by their index."""

import torch

from opkiln._core.planning import planned
from opkiln.ops import _moe
from opkiln.selftest._check import Check, Checks

_TOKENS, _EXPERTS, _TOP_K = 37, 70, 3
_ROUTE, _SCATTER, _GATHER = planned(_moe.route), planned(_moe.scatter), planned(_moe.gather)


def moe(device: torch.device) -> Checks:
    logits = torch.randn(_TOKENS, _EXPERTS)
    best = logits.double().softmax(1).topk(_TOP_K)
    counts = torch.zeros(_EXPERTS, dtype=torch.int32).to(device)
    scores, ends = torch.empty(_TOKENS, _TOP_K).to(device), counts.long()
    assignments, offsets, slots = (counts.new_empty(_TOKENS, _TOP_K) for _ in range(3))
    for dtype, width in ((torch.float16, 264), (torch.bfloat16, 264), (torch.float32, 21)):
        # Small integers stay exact when an expert multiplies them.
        tokens = torch.randint(-3, 4, (_TOKENS, width), dtype=dtype).to(device)
        by_expert, output = tokens.new_empty(_TOKENS * _TOP_K, width), torch.empty_like(tokens)
        _ROUTE(
            logits.to(device), counts.new_tensor([_TOKENS]), counts, scores, assignments, offsets
        )
        _SCATTER(tokens, counts, assignments, offsets, by_expert, ends, slots)
        by_expert *= torch.searchsorted(ends, torch.arange(len(by_expert)).to(device), right=True)[
            :, None
        ]
        _GATHER(by_expert, scores, slots, False, output, counts)
        expected = tokens.cpu() * (best.values * best.indices).sum(1, keepdim=True)
        yield Check(f"a mixture in {dtype}", output, expected, 1e-6 * expected.abs() + 1e-6)
