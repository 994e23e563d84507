"""Dropout's arithmetic against float64, and the statistics of its masks."""

import pytest
import torch

from opkiln.ops._dropout import dropout, new_keys
from tests.support.tensors import DTYPES, assert_launched, check_both_ways, random_cases


def kept(put, shape, key, ratio):
    return dropout(put(torch.ones(shape)), None, None, put(torch.tensor(key)), ratio).cpu() != 0


def test_the_output_and_gradients_follow_one_mask_in_any_dtype_and_layout(put):
    for case, (shape, dtype, layouts) in enumerate(random_cases(16, seed=1)):
        mask, key = kept(put, shape, case, 0.3), put(torch.tensor(case))
        x, residual = torch.randn(2, *shape).to(dtype)
        check_both_ways(
            put,
            lambda x, bias, residual, key=key: dropout(x, bias, residual, key, 0.3),
            lambda x, bias, residual, mask=mask: (x + bias) * mask / 0.7 + residual,
            [x, torch.randn(shape[-1]).to(dtype), residual],
            layouts,
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_long_row_has_the_same_mask_on_the_cpu(gpu, dtype):
    """Its segments are of another width there."""
    ones, key = torch.ones(2, 17000, dtype=dtype), torch.tensor(2**61 + 5)
    on_gpu, on_host = (
        [dropout(put(ones), None, other, put(key), 0.5).cpu() for other in (None, put(ones))]
        for put in (gpu.on_gpu, gpu.on_host)
    )
    torch.testing.assert_close(on_gpu, on_host, rtol=0, atol=0)
    assert torch.equal(on_gpu[0] + 1, on_gpu[1])
    name = str(dtype).removeprefix("torch.")
    assert_launched(gpu, f"dropout_{name}", f"dropout_add_{name}")


@pytest.mark.parametrize("ratio", [0.1, 0.5])
def test_rows_columns_and_keys_are_independent(gpu, ratio):
    """Scaled like this, each sum is a standard normal variable if the elements are independent."""
    masks = torch.stack([kept(gpu.on_gpu, (128, 128), key, ratio) for key in (0, 1, 2**32)])
    noise = (masks.double() - (1 - ratio)) / (ratio * (1 - ratio)) ** 0.5
    assert noise.sum().abs() / noise.numel() ** 0.5 < 4
    for lines in (noise.flatten(0, 1), noise.mT.flatten(0, 1)):
        pairs = torch.triu_indices(len(lines), len(lines), 1)
        correlations = (lines @ lines.T / 128**0.5)[pairs[0], pairs[1]]
        assert correlations.std().item() == pytest.approx(1, abs=0.05)
        assert correlations.abs().max() < 8  # Two equal lines would give about 11.


def test_the_ends_of_the_range_and_mixed_dtypes(put):
    x, bias = put(torch.full((3, 8), 2.0).half()), put(torch.full((8,), 0.5))
    residual, key = put(torch.full((3, 8), 2.0**-16)), put(torch.tensor(7))
    assert dropout(x, bias, residual, None, 0.0).unique().tolist() == [2.5 + 2.0**-16]
    assert torch.equal(dropout(x, bias, residual, key, 1.0), residual)
    assert dropout(x * torch.nan, None, None, key, 0.5).isnan().all()  # As from torch's dropout.
    assert dropout(x[:0], bias, None, key, 0.5).shape == (0, 8)


def test_a_replayed_graph_reads_the_new_key(gpu):
    ones, key = gpu.on_gpu(torch.ones(4, 64)), gpu.on_gpu(torch.tensor(1))
    first = dropout(ones, None, None, key, 0.5)
    with gpu.capture() as replay:
        output = dropout(ones, None, None, key, 0.5)
    key.copy_(new_keys(1, gpu.device)[0])
    replay()
    assert torch.equal(output, dropout(ones, None, None, key, 0.5))
    assert not torch.equal(output, first)


def test_opcheck(gpu):
    x, bias, residual = (gpu.on_gpu(torch.randn(each)) for each in ((3, 8), 8, (3, 8)))
    leaves = [each.requires_grad_() for each in (x.half(), bias, residual)]
    torch.library.opcheck(torch.ops.opkiln.dropout.default, (*leaves, new_keys(1, x.device), 0.5))


@pytest.mark.launches_nothing
def test_bad_arguments_are_named(gpu):
    x, keys = gpu.on_gpu(torch.ones(3, 8)), new_keys(2, gpu.device)
    for message, arguments in {
        "input must have a dimension": (x[0, 0], None, None, keys[0], 0.5),
        "bias must have the shape": (x, x[:, 0], None, keys[0], 0.5),
        "residual must have the shape": (x, None, x.T, keys[0], 0.5),
        "ratio must be between 0 and 1": (x, None, None, keys[0], 1.5),
        "seed must be a tensor of one int64": (x, None, None, keys, 0.5),
        "only a ratio of 0 needs none": (x, None, None, None, 0.5),
    }.items():
        with pytest.raises(ValueError, match=message):
            dropout(*arguments)
