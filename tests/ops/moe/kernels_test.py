"""Routing, scatter and gather against plain Python, on a GPU and on the host."""

import pytest
import torch

from opkiln._core.planning import planned
from opkiln.ops import _moe
from tests.support import moe
from tests.support.tensors import DTYPES, assert_accurate

route, scatter, gather = map(planned, (_moe.route, _moe.scatter, _moe.gather))


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def check_routing(put, logits, top_k, real, counts):
    expected = moe.routing(logits, top_k, real, counts)
    choices = torch.full((len(logits), top_k), 99, dtype=torch.int32)
    actual = [*map(put, (counts, choices.float(), choices, choices))]
    route(put(logits), put(int32([real, 1])), *actual)
    for ours, exact in zip(actual, expected, strict=True):
        ours = ours.cpu().to(exact.dtype)
        torch.testing.assert_close(
            ours, exact, rtol=2e-6 * exact.is_floating_point(), atol=0, equal_nan=True
        )


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "dtype"),
    [
        (1, 1, 1, torch.float32),
        (21, 8, 3, torch.bfloat16),
        (5, 70, 6, torch.float16),
        (4, 11, 11, torch.float32),
    ],
)
def test_routing(put, tokens, experts, top_k, dtype):
    """Logits are tied, a quarter of the tokens are padding, and the counts start above zero."""
    logits = (torch.randint(-9, 9, (tokens, experts)) / 4).to(dtype)
    check_routing(put, logits, top_k, tokens - tokens // 4, torch.arange(experts).int() % 3)


def test_offsets_carry_on_through_more_choices_than_a_block_takes_at_once(put):
    check_routing(put, torch.randn(1030, 4), 4, 1030, int32([0] * 4))


def test_logits_that_are_not_ordinary_numbers_still_choose_different_experts(put):
    inf, nan = torch.inf, torch.nan
    rows = [
        [-inf, 1, -inf, -inf],
        [-inf] * 4,
        [1, -nan, inf, nan],
        [-0.0, 0, -0.0, -1],
        [-3e38, 3e38, 0, 3e38],
    ]
    check_routing(put, torch.tensor(rows), 3, len(rows), int32([0] * 4))


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "width", "dtype"),
    [
        (7, 5, 3, 40, torch.float16),
        (3, 300, 5, 2056, torch.bfloat16),
        (90, 4, 3, 3, torch.bfloat16),
        (2, 3, 1, 20, torch.float32),
    ],
)
def test_scatter_is_a_stable_sort_by_expert(put, tokens, experts, top_k, width, dtype):
    """The last token is padding."""
    logits, x = torch.randn(tokens, experts), torch.randn(tokens, width).to(dtype)
    counts, _, chosen, offsets = moe.routing(logits, top_k, tokens - 1, int32([0] * experts))
    outputs = torch.full((tokens * top_k, width), 7, dtype=dtype), counts.long(), chosen
    by_expert, ends, slots = map(put, outputs)
    scatter(*map(put, (x, counts, chosen, offsets)), by_expert, ends, slots)

    order = chosen[:-1].flatten().argsort(stable=True)
    assert torch.equal(ends.cpu(), counts.cumsum(0))
    assert slots.flatten().tolist() == order.argsort().tolist() + [-1] * top_k
    assert torch.equal(by_expert[:-top_k].cpu(), x[order // top_k])
    assert (by_expert[-top_k:] == 7).all()


def test_a_choice_that_is_out_of_range_gets_no_slot(put):
    """The counts promise more rows than there are."""
    chosen, offsets = int32([[0, 2, -2, 0, 1, 1, 1]]), int32([[1, 0, 0, 2, -1, 4, 5]])
    by_expert, ends, slots = map(put, (torch.zeros(7, 8), torch.zeros(2).long(), chosen))
    scatter(*map(put, (torch.ones(1, 8), int32([2, 9]), chosen, offsets)), by_expert, ends, slots)
    assert slots.tolist() == [[1, -1, -1, -1, -1, 6, -1]]
    assert by_expert.sum(1).tolist() == [0, 8, 0, 0, 0, 0, 8]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("top_k", "width", "normalizes"), [(1, 5, False), (7, 2056, True), (2, 24, False)]
)
def test_gather(put, dtype, top_k, width, normalizes):
    """Token 1 is padding, and token 2 has a slot out of range. The rows that they leave are NaN."""
    slots, scores = torch.randperm(4 * top_k).view(4, top_k), torch.rand(4, top_k)
    by_expert = torch.randn(4 * top_k, width).to(dtype)
    weights = scores.double() / (scores.double().sum(1, keepdim=True) if normalizes else 1)
    terms = by_expert[slots] * weights[..., None]
    by_expert[slots[1]] = by_expert[slots[2, 0]] = torch.nan
    slots[1], slots[2, 0], terms[2, 0] = -1, 4 * top_k, 0
    exact = terms.sum(1)
    exact[[1, 2] if top_k == 1 else [1]] = 7

    output, counts = put(torch.full((4, width), 7, dtype=dtype)), put(int32([5] * 300))
    gather(*map(put, (by_expert, scores, slots.int())), normalizes, output, counts)
    assert_accurate(output, exact, exact.to(dtype))
    assert not counts.any()
