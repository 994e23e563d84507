"""`bert_padding`, which computes with torch on every device."""

import pytest
import torch

from opkiln.flash_attn import bert_padding

MASK = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_unpadding_and_padding_again(dtype):
    hidden = torch.randn(3, 4, 2, 5, requires_grad=True)
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(hidden, MASK.to(dtype))
    assert torch.equal(tokens, torch.cat([hidden[0, :2], hidden[2, 1:]]))
    assert indices.tolist() == [0, 1, 9, 10, 11]
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 2, 2, 5], 3, [2, 0, 3])
    assert (offsets.dtype, type(longest), used.dtype) == (torch.int32, int, torch.int32)

    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, hidden * MASK[..., None, None])
    upstream = torch.randn_like(hidden)
    padded.backward(upstream)
    assert torch.equal(hidden.grad, upstream * MASK[..., None, None])


def test_unused_places_are_kept_and_not_counted():
    unused = torch.zeros_like(MASK)
    unused[0, 2] = 1
    hidden = torch.arange(12).view(3, 4, 1)
    tokens, _, offsets, _, used = bert_padding.unpad_input(hidden, MASK, unused)
    assert tokens.flatten().tolist() == [0, 1, 2, 9, 10, 11]
    assert (offsets.tolist(), used.tolist()) == ([0, 3, 3, 6], [2, 0, 3])


def test_several_sequences_in_a_row():
    hidden, lengths = torch.arange(8).view(2, 4, 1), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    results = bert_padding.unpad_input_for_concatenated_sequences(hidden, lengths)
    tokens, indices, offsets, longest = results
    assert tokens.flatten().tolist() == indices.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (offsets.tolist(), offsets.dtype, longest) == ([0, 1, 3, 7], torch.int32, 4)


def test_indices_may_be_int32_as_transformers_has_them_when_decoding():
    rows, indices = torch.randn(2, 3), torch.tensor([2, 0], dtype=torch.int32)
    spread = bert_padding.index_put_first_axis(rows, indices, 3)
    assert torch.equal(spread, torch.stack([rows[1], torch.zeros(3), rows[0]]))
    assert torch.equal(bert_padding.index_first_axis(spread, indices), rows)


def test_refusals():
    with pytest.raises(ValueError, match=r"attention_mask must have the shape \(3, 5\)"):
        bert_padding.unpad_input(torch.zeros(3, 5, 1), MASK)
    with pytest.raises(TypeError, match="indices must be int32 or int64"):
        bert_padding.pad_input(torch.zeros(2, 1), torch.zeros(2), 1, 2)
