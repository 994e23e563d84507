"""To all code but opkiln's attention, a mask of `attn_implementation="opkiln"` is eager's."""

import copy

import pytest
import torch
import transformers
from transformers import masking_utils

import opkiln.transformers

PADDING = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0]])
POSITIONS = torch.tensor([[0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 4, 5]])


def masks(create, padding=PADDING, length=6, **options):
    """Returns opkiln's mask and eager attention's."""
    opkiln.transformers.enable()
    for name in ("opkiln", "eager"):
        config = transformers.MistralConfig(sliding_window=3, attn_implementation=name)
        yield create(config, torch.empty(2, length, 0), padding, None, **options)


def attend(mask, **options):
    torch.manual_seed(0)
    function = transformers.AttentionInterface()["opkiln"]
    return function(torch.nn.Module(), *torch.randn(3, 2, 2, 6, 8), mask, **options)[0]


def assert_same_attention(ours, eagers, **options):
    """A query of padding may see no key, and then its result means nothing."""
    sees_keys = (eagers == 0).any(3)[:, 0]
    torch.testing.assert_close(*(attend(each, **options)[sees_keys] for each in (ours, eagers)))


@pytest.mark.parametrize(
    "create", [masking_utils.create_causal_mask, masking_utils.create_sliding_window_causal_mask]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": None},
        {"padding": None, "position_ids": POSITIONS},
        {"or_mask_function": lambda batch, head, query, key: key < 3},
        {"block_sequence_ids": torch.tensor([[-1, -1, 0, 0, 0, -1]] * 2)},
        {"padding": None, "position_ids": POSITIONS, "block_sequence_ids": POSITIONS // 2},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_pattern_and_the_written_mask_are_both_eagers(create, options):
    ours, eagers = masks(create, **options)
    assert_same_attention(ours, eagers)
    assert_same_attention(ours, eagers, position_bias=torch.randn(1, 2, 6, 6))
    assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype)
    assert torch.equal(ours, eagers)


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask[:, :, 1:, :4],
        lambda mask: torch.ones(6) + mask,
        lambda mask: torch.cat([mask, mask], 3),
        lambda mask: torch.where(condition=mask == 0, input=mask, other=1.0),
        lambda mask: mask.to(torch.float64) + 0,
        lambda mask: mask.mT,
        copy.deepcopy,
    ],
)
def test_a_model_may_compute_with_the_mask(use):
    ours, eagers = masks(masking_utils.create_sliding_window_causal_mask)
    assert torch.equal(use(ours), use(eagers))


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_compiled_code_may_compute_with_the_mask(is_made_inside):
    ours, eagers = masks(masking_utils.create_causal_mask)
    config = transformers.MistralConfig(attn_implementation="opkiln")

    def use(mask):
        if is_made_inside:
            mask = masking_utils.create_causal_mask(config, torch.empty(2, 6, 0), PADDING, None)
        return torch.ones(4) + mask[..., :4], mask.shape[-1] * mask.exp()

    torch.compiler.reset()
    results = torch.compile(use, backend="aot_eager")(ours)
    torch.testing.assert_close(results, (1 + eagers[..., :4], 6 * eagers.exp()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_the_mask_reaches_attention(mode):
    with mode():
        ours, eagers = masks(masking_utils.create_causal_mask)
        ours[..., 3] = eagers[..., 3] = 0
        assert_same_attention(ours, eagers)


def test_a_mask_too_large_to_write_can_be_passed_around():
    padding = torch.ones(2, 2**20)
    mask = next(masks(masking_utils.create_causal_mask, padding, 2**20))
    mask = mask.contiguous().detach().to("meta", non_blocking=True)
    assert (mask.size(), mask.device.type) == ((2, 1, 2**20, 2**20), "meta")
    assert mask.written is None


def test_without_a_mask_is_causal_decides():
    _, eagers = masks(masking_utils.create_causal_mask, None)
    torch.testing.assert_close(attend(None, is_causal=True), attend(eagers))
    torch.testing.assert_close(attend(None), attend(torch.zeros_like(eagers), is_causal=True))


@pytest.mark.parametrize("name", ["block_indices", "head_mask", "sinks"])
def test_an_option_that_would_change_the_result_is_refused(name):
    opkiln.transformers.enable()
    with pytest.raises(NotImplementedError, match=f"cannot take {name}"):
        attend(None, **{name: torch.ones(2)})


def test_a_mask_of_another_rank_is_refused():
    opkiln.transformers.enable()
    with pytest.raises(ValueError, match=r"\[batch, heads, queries, keys\].*\(2, 6\)"):
        attend(PADDING)
