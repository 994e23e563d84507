"""The BERT layer's attention with dropout, against float64 with the mask that the kernels show."""

import pytest
import torch

from opkiln.ops import _self_attention
from opkiln.ops._dropout import new_keys
from tests.support import attention

BATCH, HEADS, RATIO = 2, 2, 0.25


def attend(packed, mask, key, ratio=RATIO):
    """`packed` is [batch, tokens, 3, heads, head size]."""
    batch, tokens, _, heads, size = packed.shape
    context, _ = _self_attention.FORWARD(packed.flatten(2), mask, key, heads, ratio)
    return context.view(batch, tokens, heads, size)


def kept_weights(gpu, key, batch, tokens, heads=HEADS):
    """If each key's value is a unit vector, a query's output is its row of weights."""
    packed = torch.zeros(batch, tokens, 3, heads, 128, dtype=torch.bfloat16)
    packed[:, :, 2] = torch.eye(tokens, 128).unsqueeze(1)
    return attend(gpu.on_gpu(packed), None, key).cpu().transpose(1, 2)[..., :tokens] != 0


def plain(packed, mask, factors):
    query, key, value = packed.permute(2, 0, 3, 1, 4)
    weights = (query @ key.mT * query.size(-1) ** -0.5 + mask).softmax(-1)
    return (weights * factors.to(weights) @ value).transpose(1, 2)


@pytest.mark.parametrize(
    ("dtype", "tokens", "size", "mask_shape", "ratio"),
    [
        (torch.float16, 70, 64, (BATCH, 1, 1), RATIO),
        (torch.bfloat16, 35, 128, (1, 1, 35), RATIO),
        (torch.float16, 19, 72, (BATCH, HEADS, 1), RATIO),
        (torch.bfloat16, 21, 8, (BATCH, 1, 21), RATIO),
        (torch.float16, 17, 24, (1, 1, 1), 0.0),
    ],
    ids=str,
)
def test_the_context_and_both_gradients(gpu, dtype, tokens, size, mask_shape, ratio):
    key = new_keys(1, gpu.device)
    factors = kept_weights(gpu, key, BATCH, tokens) / (1 - ratio) if ratio else torch.ones(())
    inputs = torch.randn(BATCH, tokens, 3, HEADS, size), torch.randn(*mask_shape, tokens)
    attention.check(
        gpu.on_gpu,
        lambda packed, mask: attend(packed, mask, key, ratio),
        lambda packed, mask: plain(packed, mask, factors),
        [each.to(dtype) for each in inputs],
        output_shape=(BATCH, tokens, HEADS, size),
    )


def test_each_weight_is_dropped_by_itself(gpu):
    first, second = (kept_weights(gpu, key, 2, 64).double() for key in new_keys(2, gpu.device))
    assert first.mean().item() == pytest.approx(1 - RATIO, abs=0.015)
    others = [second, first.mT, first.roll((1, 1), (2, 3)), *(first.roll(1, d) for d in range(4))]
    for other in others:
        assert torch.corrcoef(torch.stack([first, other]).flatten(1))[0, 1].abs() < 0.05


@pytest.mark.launches_nothing
def test_what_the_kernels_cannot_take_is_refused(gpu):
    packed, key = torch.zeros(2, 5, 3, 2, 8, device=gpu.device), new_keys(1, gpu.device)
    with pytest.raises(ValueError, match="packed must be on a GPU, with heads of 8"):
        attend(packed, None, key)
    with pytest.raises(ValueError, match="only a ratio of 0 needs none"):
        attend(packed.half(), None, None)
    with pytest.raises(ValueError, match=r"broadcast to \(2, 2, 5, 5\)"):
        attend(packed.half(), packed.new_zeros(2, 1, 1, 4), key)
    with pytest.raises(ValueError, match="mask must have four dimensions"):
        attend(packed.half(), packed.new_zeros(2, 5), key)
    with pytest.raises(ValueError, match=r"packed must be \[batch, tokens, 3 \* 5 \* head size\]"):
        _self_attention.FORWARD(packed.half().flatten(2), None, key, 5, RATIO)
