"""Flash attention's boolean and additive masks, and their gradients, against float64."""

import itertools

import pytest
import torch

from opkiln.ops import _flash
from tests.support import flash, tensors
from tests.support.flash import CAUSAL, HALVES

HALF, BRAIN = HALVES
MASK_DTYPES = [torch.bool, *tensors.DTYPES]
ROWS = list(itertools.product((1, 2), (1, 2), (1, 9)))  # Batch, heads and queries, or 1 for each.


def mask_of(shape, dtype):
    return torch.rand(shape) < 0.7 if dtype == torch.bool else torch.randn(shape).to(dtype)


def problem(dtype=HALF):
    return flash.random(dtype, 9, 21, batch=2, heads=2, key_heads=1)


@pytest.mark.parametrize("dtype", [torch.bool, HALF])
@pytest.mark.parametrize("rows", [*ROWS, (2, 9), (9,), ()], ids=str)
def test_every_broadcast_of_the_rows(put, rows, dtype):
    flash.check(put, *problem(), mask=mask_of((*rows, 21), dtype))


@pytest.mark.parametrize("rows", ROWS, ids=str)
def test_a_bool_mask_that_is_broadcast_over_the_keys(put, rows):
    mask = torch.arange(1, torch.Size(rows).numel() + 1).view(*rows, 1) % 4 != 2
    flash.check(put, *problem(), mask=mask)


@pytest.mark.parametrize("shape", [*((*rows, 1) for rows in ROWS), ()], ids=str)
def test_a_bias_that_is_broadcast_over_the_keys(put, shape):
    """Only a sink gives it an effect. Its gradient has too few elements to compare with torch's."""
    given = dict(zip(("query", "key", "value"), problem(), strict=True))
    given |= {"mask": torch.randn(shape), "sinks": torch.tensor([2.0, 3.0])}
    grad = torch.randn_like(given["query"])
    actual = flash.results(_flash.attention, flash.mapped(put, given), put(grad))
    exact = flash.results(flash.formula, flash.widened(given), grad)
    # Each row that is summed brings a rounding error of its own.
    slack = 2 * torch.finfo(HALF).eps * (36 / given["mask"].numel()) ** 0.5
    for name in ("output", "mask"):
        torch.testing.assert_close(actual[name].cpu().double(), exact[name], rtol=0, atol=slack)


@pytest.mark.parametrize(("dtype", "mask_dtype"), list(itertools.product(HALVES, MASK_DTYPES)))
def test_every_dtype_over_several_tiles(put, dtype, mask_dtype):
    flash.check(put, *flash.random(dtype, 66, 131), mask=mask_of((66, 131), mask_dtype))


@pytest.mark.parametrize("shape", [(2, 9, 21), (2, 1, 21), (2, 2, 9, 21), None], ids=str)
def test_a_key_mask_applies_beside_a_bias(put, shape):
    masks = {"key_mask": mask_of((2, 21), torch.bool)}
    if shape:
        masks["mask"] = mask_of(shape, HALF)
    actual = flash.check(put, *problem(), **masks)
    assert not actual["value"].cpu()[~masks["key_mask"]].any()


@pytest.mark.parametrize("shape", [(130, 130), (130,)], ids=str)
def test_a_bias_has_no_gradient_outside_the_window(put, shape):
    given = flash.random(BRAIN, 130, 130, 64)
    actual = flash.check(put, *given, mask=torch.randn(shape), window=(10, 0))
    assert len(shape) == 1 or not (actual["mask"].triu(1).any() or actual["mask"].tril(-11).any())


@pytest.mark.parametrize("layout", tensors.LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bool, HALF, torch.float32])
def test_a_mask_in_any_layout(put, layout, dtype):
    def place(tensor):
        return tensors.laid_out(put(tensor), layout) if tensor is mask else put(tensor)

    mask = mask_of((2, 9, 24), dtype)
    flash.check(place, *flash.random(HALF, 9, 24, heads=2), mask=mask)


def test_an_expanded_bias_gets_a_gradient_for_each_element(put):
    def place(tensor):
        return put(mask[:1, :1, :1]).expand_as(mask) if tensor is mask else put(tensor)

    mask = torch.randn(21).half().expand(2, 2, 9, 21)
    flash.check(place, *problem(), mask=mask)


@pytest.mark.parametrize("dtype", MASK_DTYPES)
def test_hidden_tiles_rows_and_batches(put, dtype):
    is_seen = torch.ones(2, 1, 20, 80, dtype=torch.bool)
    is_seen[0, ..., :66] = is_seen[0, :, 7] = is_seen[1] = False
    mask = is_seen if dtype == torch.bool else is_seen.float().log().to(dtype)
    actual = flash.check(put, *flash.random(BRAIN, 20, 80, batch=2), mask=mask)
    for name in ("output", "query"):
        assert not actual[name][0, 7].any()
        assert not actual[name][1].any()
    for name in ("key", "value"):
        assert not actual[name][0, :66].any()
        assert not actual[name][1].any()


@pytest.mark.parametrize(
    ("dtype", "mask_dtype"), [(HALF, HALF), (BRAIN, BRAIN), (HALF, torch.float32)]
)
def test_padding_by_the_lowest_number(put, dtype, mask_dtype):
    mask = torch.zeros(2, 1, 1, 80, dtype=mask_dtype)
    mask[0, ..., :66] = mask[1, ..., 9:] = torch.finfo(mask_dtype).min
    actual = flash.check(put, *flash.random(dtype, 5, 80, batch=2), mask=mask, window=CAUSAL)
    assert not actual["value"][0, :66].any()


def test_a_row_with_only_the_lowest_number_is_an_average(put):
    """The scores are lost in the sum, as they are in torch."""
    query, key, value = flash.random(BRAIN, 9, 70)
    mask = torch.zeros(9, 70, dtype=BRAIN)
    mask[3] = torch.finfo(BRAIN).min
    given, grad = (
        {"query": query, "key": key, "value": value, "mask": mask},
        torch.randn_like(query),
    )
    actual = flash.results(_flash.attention, flash.mapped(put, given), put(grad))
    exact, torchs = (flash.results(flash.formula, x, grad) for x in (flash.widened(given), given))
    torch.testing.assert_close(exact["output"][:, 3], value.double().mean(1))
    for name in ("output", *given):
        tensors.assert_accurate(actual[name], exact[name], torchs[name])


@pytest.mark.parametrize("dtype", [torch.bool, BRAIN])
def test_one_query_without_gradients_keeps_its_mask(put, dtype):
    given, mask = flash.random(BRAIN, 1, 300, 64, heads=4, key_heads=2), mask_of((4, 1, 300), dtype)
    flash.check_sequences(*_flash.attention(*map(put, given), mask=put(mask)), *given, mask=mask)
