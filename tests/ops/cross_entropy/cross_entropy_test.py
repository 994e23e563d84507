import math

import pytest
import torch

from opkiln import ops
from tests.support.losses import reference, targets, with_gradients
from tests.support.tensors import DTYPES, LAYOUTS, assert_accurate, assert_launched, laid_out

OPTIONS = {
    "plain": {},
    "smoothed": {"label_smoothing": 0.1, "reduction": "sum"},
    "capped": {"softcap": 3.0, "reduction": "none"},
    "z-loss": {"z_loss": 0.01},
    "all": {"label_smoothing": 0.3, "softcap": 30.0, "z_loss": 0.1},
}


def check(put, logits, target, weight=None, layout="contiguous", **options):
    def torchs(x):
        return reference(x, target, weight, **options)

    def ours(x):
        placed = laid_out(put(target), layout) if target.dim() else put(target)
        return ops.cross_entropy(x, placed, None if weight is None else put(weight), **options)

    upstream = torch.randn(torchs(logits).shape).to(logits.dtype)
    actual = with_gradients(ours, [laid_out(put(logits), layout)], upstream)
    exact = with_gradients(torchs, [logits.double()], upstream)
    for triple in zip(actual, exact, with_gradients(torchs, [logits], upstream), strict=True):
        assert_accurate(*triple)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("classes", [1, 10, 301, 20011])
def test_any_number_of_classes(put, dtype, classes):
    rows = 3 if classes > 1000 else 70
    check(put, (3 * torch.randn(rows, classes)).to(dtype), targets(rows, classes))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("kind", ["indices", "probabilities"])
def test_options(put, options, kind):
    for weight, dtype in (None, torch.float32), (torch.rand(203) + 0.5, torch.bfloat16):
        logits = (3 * torch.randn(9, 203)).to(dtype)
        check(put, logits, targets(9, 203, kind), weight, **OPTIONS[options])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(gpu, layout):
    for kind in ("indices", "probabilities"):
        check(gpu.on_gpu, torch.randn(6, 88).half(), targets(6, 88, kind), layout=layout)


@pytest.mark.parametrize(
    ("dtype", "options"), [*zip(DTYPES, ["all", "z-loss", "plain"], strict=True)], ids=str
)
def test_a_vocabulary_is_scored_in_place(gpu, dtype, options):
    """Its rows are longer than shared memory can keep. One feature for each makes them exact."""
    x, weight, target = (
        torch.eye(3).to(dtype),
        torch.randn(100_003, 3).to(dtype),
        targets(3, 100_003),
    )

    def ours(x):
        return ops.linear_cross_entropy(x, *map(gpu.on_gpu, (weight, target)), **OPTIONS[options])

    def torchs(x):
        return reference((x @ weight.to(x).t()).double(), target, **OPTIONS[options]).to(x.dtype)

    pairs = (ours, gpu.on_gpu(x)), (torchs, x.double()), (torchs, x)
    for triple in zip(*(with_gradients(f, [it], torch.ones(())) for f, it in pairs), strict=True):
        assert_accurate(*triple)
    assert_launched(gpu, f"cross_entropy_in_place_{str(dtype).removeprefix('torch.')}")


def test_one_row_and_many_dimensions(gpu):
    check(gpu.on_gpu, torch.randn(7), torch.tensor(3), reduction="none")
    check(gpu.on_gpu, torch.randn(2, 7, 3, 4), torch.randint(7, (2, 3, 4)), reduction="none")
    check(gpu.on_gpu, torch.randn(2, 7, 3), torch.randn(2, 7, 3).softmax(1))
    check(gpu.on_gpu, torch.randn(8, 7), torch.arange(8) % 3, ignore_index=2)


def test_rows_that_are_far_from_zero_masked_or_confident(gpu):
    logits, target = torch.randn(8, 100), torch.arange(8)
    check(gpu.on_gpu, logits + 1e4, target, label_smoothing=0.1, reduction="none")
    check(gpu.on_gpu, logits.index_fill(1, torch.arange(8, 90), -torch.inf), target)
    check(gpu.on_gpu, logits + 14 * torch.eye(8, 100), target, reduction="none")
    check(gpu.on_gpu, logits, target, softcap=1e6)


@pytest.mark.parametrize("stray", [100, -1, 2**32 + 3, -(2**40)])
def test_a_target_out_of_range_is_not_scored(gpu, stray):
    logits = gpu.on_gpu(torch.randn(3, 100)).requires_grad_()
    target, weight = gpu.on_gpu(torch.tensor([3, stray, 5])), gpu.on_gpu(torch.ones(100))
    for options in {}, {"weight": weight, "label_smoothing": 1.0}:
        losses = ops.cross_entropy(logits, target, reduction="none", **options)
        (grad,) = torch.autograd.grad(losses.sum(), logits)
        assert losses.isnan().tolist() == grad.isnan().all(1).tolist() == [False, True, False]
        assert ops.cross_entropy(logits, target, **options).isnan()


def test_ignored_rows_are_never_read(put):
    logits = put(torch.full([2, 50], torch.nan)).requires_grad_()
    loss = ops.cross_entropy(logits, put(torch.tensor([-100, -100])), reduction="sum")
    mean = ops.cross_entropy(logits, put(torch.tensor([-100, -100])))
    assert (loss.item(), math.isnan(mean.item())) == (0, True)
    assert not torch.autograd.grad(mean, logits)[0].any()


def test_a_second_backward_pass_and_untouched_logits(gpu):
    values = torch.randn(4, 33)
    logits = gpu.on_gpu(values).requires_grad_()
    loss = ops.cross_entropy(logits, gpu.on_gpu(torch.arange(4, dtype=torch.int32)))
    first, second = (torch.autograd.grad(k * loss, logits, retain_graph=True)[0] for k in (1, 2))
    assert torch.equal(2 * first, second)
    assert torch.equal(logits.cpu(), values)


def test_the_dtype_of_the_loss(gpu):
    logits, target = gpu.on_gpu(torch.zeros(2, 3).bfloat16()), gpu.on_gpu(torch.arange(2))
    assert ops.cross_entropy(logits, target).dtype == torch.bfloat16
    assert ops.cross_entropy(logits, target, dtype=torch.float32).item() == pytest.approx(1.0986123)
    with torch.autocast(logits.device.type, torch.bfloat16):
        assert ops.cross_entropy(logits, target).dtype == torch.float32
    with pytest.warns(UserWarning, match="reduction='none'"):
        assert ops.cross_entropy(logits, target, None, True, -100, False).shape == (2,)


@pytest.mark.launches_nothing
def test_no_rows(gpu):
    logits, target = gpu.on_gpu(torch.ones(0, 5)).requires_grad_(), gpu.on_gpu(torch.arange(0))
    loss = ops.cross_entropy(logits, target, reduction="sum")
    assert (loss.item(), torch.autograd.grad(loss, logits)[0].shape) == (0, (0, 5))


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": torch.ones(2, 5).double()}, TypeError, "input must be float32"),
        ({"input": torch.ones(2, 0)}, ValueError, "from 1 to 2.31 - 1 classes"),
        ({"target": torch.arange(3)}, ValueError, r"class indices of the shape \(2,\)"),
        ({"target": torch.ones(2)}, ValueError, r"probabilities of the shape \(2, 5\)"),
        ({"target": [0, 1]}, TypeError, "target must be a tensor"),
        ({"weight": torch.ones(4)}, ValueError, "a value for each class"),
        ({"reduction": "Mean"}, ValueError, "Did you mean mean"),
        ({"label_smoothing": 1.5}, ValueError, "from 0 to 1"),
        ({"softcap": -1}, ValueError, "softcap must be"),
        ({"z_loss": math.nan}, ValueError, "z_loss must be"),
        ({"target": torch.tensor([0, 5])}, IndexError, "has the class 5"),
    ],
)
def test_bad_arguments(gpu, changes, error, message):
    given = {"input": torch.ones(2, 5), "target": torch.arange(2)} | changes
    with pytest.raises(error, match=message):
        ops.cross_entropy(
            **{k: gpu.on_host(v) if torch.is_tensor(v) else v for k, v in given.items()}
        )


def test_a_target_that_needs_a_gradient_is_refused(gpu):
    logits, target = (gpu.on_gpu(torch.rand(2, 5)).requires_grad_() for _ in range(2))
    with pytest.raises(NotImplementedError, match="detach"):
        ops.cross_entropy(logits, target).backward()


@pytest.mark.real_gpu
def test_more_than_2_to_the_31_elements(gpu):
    logits = torch.zeros(2**14 + 1, 2**17, dtype=torch.bfloat16, device=gpu.device)
    logits[-1, -1], target = 50, torch.zeros(len(logits), dtype=torch.long, device=gpu.device)
    losses = ops.cross_entropy(logits.requires_grad_(), target, reduction="none")
    losses.sum().backward()
    assert (losses[-1], logits.grad[-1, -1], logits.grad[-1, 0]) == (50, 1, -1)


def test_the_bits_do_not_depend_on_where_the_allocator_puts_the_logits(gpu):
    logits, target = torch.randn(32, 1001), gpu.on_gpu(targets(32, 1001))
    memory, grads = gpu.on_gpu(torch.zeros(logits.numel() + 16)), []
    for start in (0, 16):
        placed = memory[start : start + logits.numel()].view_as(logits).copy_(logits)
        leaf = placed.detach().requires_grad_()
        grads += torch.autograd.grad(ops.cross_entropy(leaf, target), leaf)
    assert torch.equal(*grads)
