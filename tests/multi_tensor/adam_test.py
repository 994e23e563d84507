"""The kernel and its checks, through the function that DeepSpeed calls."""

import itertools
import math
import random

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from opkiln.deepspeed._ops.fused_adam import multi_tensor_adam
from tests.support.adam import AFTER_ONE_STEP, DTYPES, assert_all

GRAD, PARAM, EXP_AVG, EXP_AVG_SQ = range(4)

pytestmark = pytest.mark.usefixtures("reader")


def step(lists, *, number=1, mode=1, corrected=1, decay=0.0, betas=(0.9, 0.999)):
    multi_tensor_adam(65536, None, lists, 0.1, *betas, 1e-8, number, mode, corrected, decay)


def standard(gpu, shapes, dtype=torch.float32):
    return [
        [torch.full(torch.Size(shape), value, dtype=dtype, device=gpu.device) for shape in shapes]
        for value in (1.0, 1.0, 0.0, 0.0)
    ]


def randomize(lists):
    for tensor in itertools.chain(*lists):
        tensor.copy_(torch.randn(tensor.shape))
    for tensor in lists[EXP_AVG_SQ]:
        tensor.abs_().add_(0.01)
    return lists


def expected(row, *, number=1, mode=1, corrected=1, decay=0.0, betas=(0.9, 0.999)):
    g, p, m, v = (tensor.double() for tensor in row)
    g_in = g + decay * p if mode == 0 else g
    m = betas[0] * m + (1 - betas[0]) * g_in
    v = betas[1] * v + (1 - betas[1]) * g_in**2
    c1, c2 = (1 - beta**number if corrected else 1 for beta in betas)
    direction = (m / c1) / ((v / c2).sqrt() + 1e-8) + (decay * p if mode == 1 else 0)
    return g.clone(), p - 0.1 * direction, m, v


def check_step(lists, **options):
    """Each result is the float64 one rounded to its dtype, give or take fp32's own rounding."""
    rows = list(zip(*lists, strict=True))
    wanted = [expected(row, **options) for row in rows]
    step(lists, **options)
    for actual, want in zip(itertools.chain(*rows), itertools.chain(*wanted), strict=True):
        rtol = torch.finfo(actual.dtype).eps / 2 + 5e-7
        torch.testing.assert_close(actual.double(), want, rtol=rtol, atol=5e-7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_standard_step(gpu, dtype):
    lists = standard(gpu, [[1], [7], [2048], [5000]], dtype)
    step(lists)
    for param in lists[PARAM]:
        assert_all(param, AFTER_ONE_STEP[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {"mode": 0, "decay": 0.1},
        {"mode": 1, "decay": 0.1, "number": 7},
        {"corrected": 0, "number": 3},
        {"corrected": 0, "number": 0},
        {"number": 10**9},
        {"betas": (0.0, 0.0)},
    ],
    ids=str,
)
def test_matches_float64(gpu, dtype, options):
    shapes = [[], [3], [2047], [2048], [2049], [33, 130], [4104]]
    check_step(randomize(standard(gpu, shapes, dtype)), **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_views_at_any_offset_leave_their_neighbours_alone(gpu, dtype):
    rng = random.Random(0)
    buffers, lists = [], [[], [], [], []]
    for _ in range(80):
        size = rng.choice([1, 8, 15, 1024, 2040, 2048, 2056, 4099])
        aligned = rng.random() < 0.5
        for column in lists:
            offset = 8 if aligned else rng.randrange(1, 17)
            buffer = torch.full([offset + size + 16], 7.0, dtype=dtype, device=gpu.device)
            column.append(buffer[offset : offset + size])
            buffers += [buffer[:offset], buffer[offset + size :]]
    check_step(randomize(lists))
    assert_all(torch.cat(buffers), 7.0)


LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "gaps": lambda t: t.repeat_interleave(2, dim=3)[..., ::2],
}


@pytest.mark.parametrize("param_layout", LAYOUTS)
@pytest.mark.parametrize("other_layout", LAYOUTS)
def test_any_mix_of_layouts(gpu, param_layout, other_layout):
    lists = standard(gpu, [[2, 3, 4, 5], [1, 3, 1, 5]])
    layouts = other_layout, param_layout, other_layout, param_layout
    pairs = zip(layouts, lists, strict=True)
    check_step(randomize([list(map(LAYOUTS[name], column)) for name, column in pairs]))


def test_interleaved_views_of_one_buffer_do_not_count_as_overlap(gpu):
    buffer = torch.empty(50, 4, device=gpu.device)
    check_step(randomize([[column] for column in buffer.unbind(1)]))


def test_a_lazily_negated_gradient(gpu):
    lists = standard(gpu, [[1], [3]])
    lists[GRAD] = [torch.complex(grad, grad).conj().imag for grad in lists[GRAD]]
    step(lists)
    assert_all(torch.cat(lists[PARAM]), 1.1)


@pytest.mark.parametrize("column", range(4))
def test_a_dense_tensor_that_is_lazily_negated(gpu, column):
    lists = randomize(standard(gpu, [[1], [3], [40, 60]]))
    lists[column] = [torch._neg_view(-tensor) for tensor in lists[column]]
    check_step(lists, decay=0.1)


@pytest.mark.launches_nothing
def test_overlap_through_another_storage(gpu):
    lists, buffer = standard(gpu, [[4], [6]]), torch.ones(8, device=gpu.device)
    lists[PARAM] = [buffer[::2], torch.from_dlpack(buffer[2:])]
    with pytest.raises(ValueError, match="share memory"):
        step(lists)


def test_gradients_may_be_expanded_or_shared(gpu):
    lists = randomize(standard(gpu, [[6, 5]] * 3))
    lists[GRAD] = [lists[GRAD][0], lists[GRAD][0], lists[GRAD][0][0].expand(6, 5)]
    check_step(lists)


def test_an_empty_tensor_at_any_position(gpu):
    lists = standard(gpu, [[4], [0]])
    step(lists)
    assert_all(lists[PARAM][0], 0.9)

    for position in range(201):
        buffers = [torch.full([200, 3], value, device=gpu.device) for value in (1.0, 1.0, 0.0, 0.0)]
        lists = [list(buffer.unbind()) for buffer in buffers]
        for column in lists:
            column.insert(position, torch.empty(0, device=gpu.device))
        step(lists)
        assert_all(buffers[PARAM], 0.9)


@pytest.mark.launches_nothing
@pytest.mark.parametrize("shapes", [[], [[0]], [[3, 0, 2]]], ids=str)
def test_no_elements(gpu, shapes):
    lists = standard(gpu, shapes)
    step(lists)
    assert [list(param.shape) for param in lists[PARAM]] == shapes


@pytest.mark.real_gpu
def test_more_than_2_to_the_31_elements(gpu):
    lists = standard(gpu, [[2**31 + 8]], torch.bfloat16)
    step(lists)
    (param,) = lists[PARAM]
    assert [param[index].item() for index in (0, 2**31 - 1, 2**31, -1)] == [0.8984375] * 4
    assert [bound.item() for bound in param.aminmax()] == [0.8984375] * 2


def test_denormals_and_special_values(gpu):
    lists = standard(gpu, [[5]])
    lists[GRAD][0].copy_(torch.tensor([1e-20, 0.0, math.nan, math.inf, 1.0]))
    lists[PARAM][0][4] = -math.inf
    step(lists, decay=1e-9)
    param = lists[PARAM][0].tolist()
    assert lists[EXP_AVG_SQ][0][0].item() == pytest.approx(1e-43, rel=0.02, abs=0)
    assert (param[0], param[1], param[4]) == (1.0, 1.0, -math.inf)
    assert all(map(math.isnan, param[2:4]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_do_not_depend_on_alignment(gpu, dtype):
    aligned = randomize(standard(gpu, [[4096]], dtype))
    shifted = [[torch.cat([column[0][:1], column[0]])[1:]] for column in aligned]
    step(aligned, decay=0.1)
    step(shifted, decay=0.1)
    assert all(torch.equal(a[0], b[0]) for a, b in zip(aligned, shifted, strict=True))


def test_autograd_notices_the_write(gpu):
    lists = standard(gpu, [[3]])
    loss = lists[PARAM][0].requires_grad_().square().sum()
    step(lists)
    assert [column[0]._version > 0 for column in lists] == [False, True, True, True]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_made_in_inference_mode_have_no_version_to_bump(gpu):
    with torch.inference_mode():
        lists = standard(gpu, [[3]])
    step(lists)
    assert_all(lists[PARAM][0], 0.9)


def test_a_subclass_of_parameter(gpu):
    class Tagged(torch.nn.Parameter):
        pass

    lists = standard(gpu, [[3]])
    lists[PARAM] = [Tagged(lists[PARAM][0])]
    step(lists)
    assert_all(lists[PARAM][0], 0.9)


def freed(tensor):
    tensor = tensor.repeat(2, 1)[4:]  # At an offset, so that its address will not be null.
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("column", "spoil", "error", "message"),
    [
        (EXP_AVG, lambda t, gpu, _: gpu.on_host(t), ValueError, "exp_avg of parameter 1.*the host"),
        (
            PARAM,
            lambda t, gpu, _: gpu.on_host(t),
            ValueError,
            "grad of parameter 1 must be on the host",
        ),
        (GRAD, lambda t, *_: t.to("meta"), ValueError, "grad of parameter 1.*is on meta"),
        (
            GRAD,
            lambda t, *_: t.half(),
            TypeError,
            "grad of parameter 1 is float16, but must be float32",
        ),
        (PARAM, lambda t, *_: t.double(), TypeError, "float16 or bfloat16, not torch.float64"),
        (GRAD, lambda t, *_: t.to(torch.complex64), TypeError, "not torch.complex64"),
        (GRAD, lambda t, *_: t.to_sparse(), TypeError, "must be dense"),
        (GRAD, lambda t, *_: TwoTensor(t, t), TypeError, "must be a plain tensor"),
        (GRAD, lambda *_: None, TypeError, "must be a tensor, not NoneType"),
        (EXP_AVG_SQ, lambda t, *_: t[:3], ValueError, r"shape \(4, 6\), not \(3, 6\)"),
        (EXP_AVG_SQ, lambda t, *_: t.view(6, 4), ValueError, r"shape \(4, 6\), not \(6, 4\)"),
        (EXP_AVG, lambda t, *_: t[0].expand(4, 6), ValueError, "its elements share memory"),
        (PARAM, lambda t, *_: freed(t), ValueError, "storage freed"),
        (EXP_AVG, lambda *a: a[2][EXP_AVG_SQ][1], ValueError, "exp_avg of.*exp_avg_sq of.*share"),
        (GRAD, lambda *a: a[2][PARAM][1], ValueError, "share memory"),
        (PARAM, lambda *a: a[2][PARAM][0][1:5], ValueError, "parameter 0 and parameter 1 share"),
        (PARAM, lambda *a: a[2][PARAM][0][::2], ValueError, "parameter 0 and parameter 1 share"),
        (EXP_AVG, lambda *a: a[2][GRAD][0].view(12, 4)[:6].T, ValueError, "share memory"),
    ],
)
def test_a_bad_tensor_is_refused_before_anything_changes(gpu, column, spoil, error, message):
    good = standard(gpu, [[8, 6], [4, 6]])
    lists = [list(tensors) for tensors in good]
    lists[column][1] = spoil(good[column][1], gpu, good)
    with pytest.raises(error, match=message):
        step(lists)
    for tensors, value in zip(good, (1, 1, 0, 0), strict=True):
        assert_all(torch.cat(tensors), value)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": 2}, "mode must be 0"),
        ({"number": 0}, "step counts from 1"),
        ({"betas": (1.0, 0.999)}, "beta1 must be"),
        ({"betas": (0.9, math.nan)}, "beta2 must be"),
    ],
    ids=str,
)
def test_a_bad_number_is_refused(gpu, options, message):
    with pytest.raises(ValueError, match=message):
        step(standard(gpu, [[3]]), **options)


@pytest.mark.launches_nothing
def test_reading_ahead_survives_what_is_not_a_plain_tensor(gpu):
    lists = standard(gpu, [[3]] * 40)
    lists[GRAD][20:24] = [None, 1.0, lists[GRAD][0].to_sparse(), lists[GRAD][0].to("meta")]
    with pytest.raises(TypeError, match="grad of parameter 20 must be a tensor"):
        step(lists)


@pytest.mark.launches_nothing
def test_lists_must_be_four_of_one_length(gpu):
    lists = standard(gpu, [[3], [3]])
    for wrong in (lists[:3], [*lists[:3], lists[3][:1]]):
        with pytest.raises(ValueError, match="4 lists of one length"):
            step(wrong)
