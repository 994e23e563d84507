import itertools

import pytest
import torch

from opkiln import ops
from tests.support.tensors import DTYPES, LAYOUTS, assert_accurate, assert_launched, laid_out


def formula(heads, cos, sin, interleaved, columns):
    """It takes a table entry for each column, and computes in the dtype of `heads`."""
    x, rest = heads[..., :columns], heads[..., columns:]
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-x[..., columns // 2 :], x[..., : columns // 2]], -1)
    cos, sin = (each.unsqueeze(-3).to(heads.dtype) for each in (cos, sin))
    return torch.cat([x * cos + turned * sin, rest], -1)


def check(put, dtype, size, columns, interleaved, layout, table_shape=(2, 5), by_pair=False):
    query, query_grad = torch.randn(2, 2, 7, 5, size).to(dtype)
    key, key_grad = torch.randn(2, 2, 1, 5, size).to(dtype)
    # The entries for the two columns of a pair differ, so that a wrong one shows.
    given = tables = torch.randn(2, *table_shape, columns // (1 + by_pair)).to(dtype)
    if by_pair:
        tables = given.repeat_interleave(2, -1) if interleaved else torch.cat([given] * 2, -1)

    def expected(heads, grad):
        output = formula(leaf := heads.detach().requires_grad_(), *tables, interleaved, columns)
        return output, *torch.autograd.grad(output, leaf, grad.to(heads.dtype))

    leaves = [laid_out(put(each), layout).requires_grad_() for each in (query, key)]
    placed = [laid_out(put(each), layout) for each in given]
    outputs = ops.rope(*leaves, *placed, interleaved=interleaved, rotary_dim=columns)
    grads = [laid_out(put(each), layout) for each in (query_grad, key_grad)]
    found = zip(outputs, torch.autograd.grad(outputs, leaves, grads), strict=True)
    for actual, heads, grad in zip(found, (query, key), (query_grad, key_grad), strict=True):
        for triple in zip(
            actual, expected(heads.double(), grad), expected(heads, grad), strict=True
        ):
            assert_accurate(*triple)
        assert actual[0].transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
def test_whole_and_partial_widths(put, dtype, interleaved):
    widths = [(64, 64), (40, 16), (96, 48), (20, 12), (7, 2)]
    for (size, columns), by_pair in itertools.product(widths, [False, True]):
        check(put, dtype, size, columns, interleaved, "contiguous", by_pair=by_pair)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_shared_tables(gpu, layout):
    for table_shape in [(5,), (1, 5)]:
        check(gpu.on_gpu, torch.bfloat16, 32, 32, False, layout, table_shape)


@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_the_first_column_at_position_one(gpu, size):
    heads = gpu.on_gpu(torch.eye(1, size).view(1, 1, 1, size).half())
    angles = gpu.on_gpu(1e4 ** -torch.linspace(0, 1, size // 2)[None])
    query, key = ops.rope(heads, None, angles.cos(), angles.sin())
    assert key is None
    assert query[0, 0, 0, :: size // 2].tolist() == pytest.approx([0.5403, 0.8415], abs=3e-4)


def test_slices_of_one_projection_take_one_launch_of_the_fast_kernel(gpu):
    fused = gpu.on_gpu(torch.randn(2, 5, 6, 32).half()).transpose(1, 2)
    cos, sin = gpu.on_gpu(torch.randn(2, 5, 32))
    query, key = ops.rope(fused[:, :4], fused[:, 4:5], cos, sin)
    expected = formula(fused.float(), cos, sin, False, 32)[:, :5].half()
    torch.testing.assert_close(torch.cat([query, key], 1), expected)
    assert_launched(gpu, "rope_halves_float16_table_float32")
    assert not hasattr(gpu, "_machine") or len(gpu._machine.launches) == 1


@pytest.mark.parametrize("used", [0, 1])
def test_a_gradient_for_one_result_alone(gpu, used):
    heads = [gpu.on_gpu(torch.randn(1, 2, 3, 8)).requires_grad_() for _ in range(2)]
    ones, zeros = gpu.on_gpu(torch.ones(3, 8)), gpu.on_gpu(torch.zeros(3, 8))
    ops.rope(*heads, 2 * ones, zeros)[used].sum().backward()
    assert (heads[used].grad == 2).all()
    assert heads[1 - used].grad is None


@pytest.mark.launches_nothing
@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (2, 2, 0, 8), (2, 0, 3, 8)])
def test_empty_tensors(gpu, shape):
    heads, table = gpu.on_gpu(torch.ones(shape)), gpu.on_gpu(torch.ones(shape[2], 8))
    assert [each.shape for each in ops.rope(heads, heads, table, table)] == [shape] * 2


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": torch.ones(2, 3, 8)}, ValueError, r"query must be \[batch, heads"),
        ({"key": torch.ones(1, 2, 4, 8)}, ValueError, "like query but for its heads"),
        ({"key": torch.ones(1, 2, 3, 8).half()}, TypeError, "key must be float32"),
        ({"cos": torch.ones(4, 8), "sin": torch.ones(4, 8)}, ValueError, r"cos must be \[3, col"),
        ({"cos": torch.ones(3, 6), "sin": torch.ones(3, 6)}, ValueError, "pass rotary_dim"),
        ({"sin": torch.ones(3, 4)}, ValueError, "like cos"),
        ({"sin": None}, TypeError, "sin must be a tensor"),
        ({"rotary_dim": 3}, ValueError, "must be even"),
        ({"rotary_dim": 16}, ValueError, "at most the head size"),
    ],
)
def test_bad_arguments(gpu, changes, error, message):
    heads, table = torch.ones(1, 2, 3, 8), torch.ones(3, 8)
    with pytest.raises(error, match=message):
        ops.rope(**{"query": heads, "key": heads, "cos": table, "sin": table} | changes)


def test_tables_that_need_gradients_are_refused(gpu):
    heads, table = gpu.on_gpu(torch.ones(1, 2, 3, 8)), gpu.on_gpu(torch.ones(3, 8))
    with pytest.raises(NotImplementedError, match="detach"):
        ops.rope(heads, None, table.requires_grad_(), table)[0].sum().backward()


@pytest.mark.real_gpu
def test_more_than_2_to_the_31_elements(gpu):
    query = torch.zeros(2**12 + 1, 4, 1024, 128, dtype=torch.bfloat16, device=gpu.device)
    query[-1, -1, -1, 0], table = 1, torch.full([1024, 64], 0.5, device=gpu.device)
    rotated, _ = ops.rope(query, None, table, table)
    assert rotated[-1, -1, -1, ::64].tolist() == [0.5, 0.5]
    assert rotated.sum().item() == 1
