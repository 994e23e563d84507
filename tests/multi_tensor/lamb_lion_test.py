"""The `fused_lamb` and `fused_lion` ops, through the functions that DeepSpeed calls."""

import pytest
import torch

from opkiln.deepspeed._ops.fused_lamb import lamb
from opkiln.deepspeed._ops.fused_lion import multi_tensor_lion
from tests.support import references
from tests.support.adam import DTYPES, assert_all

NO_COPY = torch.tensor([])


def lamb_step(p, copy, m, v, g, *, scale=1.0, number=1, mode=1, corrected=1, limits=(10.0, 0.01)):
    return lamb(
        p, copy, m, v, g, 0.1, 0.9, 0.999, *limits, 1e-3, scale, number, mode, corrected, 0.1
    )


def guarded(put, size, dtype, offset=8):
    buffer = put(torch.full([offset + size + 16], 7.0, dtype=dtype))
    return buffer[offset : offset + size], lambda: torch.cat(
        [buffer[:offset], buffer[offset + size :]]
    )


@pytest.mark.parametrize(
    ("size", "offset"), [(1, 8), (2047, 8), (2048, 8), (20_484, 4), (20_484, 3)]
)
@pytest.mark.parametrize(
    ("grad_dtype", "copy_dtype"),
    [
        (torch.float32, None),
        (torch.float16, None),
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
def test_lamb_on_master_weights(put, size, offset, grad_dtype, copy_dtype):
    dtypes = [torch.float32] * 3 + [grad_dtype, copy_dtype or grad_dtype]
    (p, m, v, g, copy), guards = zip(
        *(guarded(put, size, each, offset) for each in dtypes), strict=True
    )
    p.normal_(), m.zero_(), v.zero_()
    twin = p.double()
    exact = references.Lamb([twin], lr=0.1, eps=1e-3, weight_decay=0.1)
    for number in (1, 2):
        twin.grad = g.normal_(std=128).double() / 128
        ratio = lamb_step(p, copy if copy_dtype else NO_COPY, m, v, g, scale=128.0, number=number)
        exact.step()
        assert (ratio.shape, ratio.device) == ((1,), p.device)
        assert ratio.item() == pytest.approx(exact.ratios[0], rel=1e-6)
    wanted = [twin, *exact.state[twin].values()]
    torch.testing.assert_close([p.double(), m.double(), v.double()], wanted, rtol=1e-6, atol=1e-6)
    assert torch.equal(copy, p.to(copy_dtype)) if copy_dtype else (copy == 7).all()
    for guard in guards:
        assert_all(guard(), 7.0)


@pytest.mark.parametrize(("mode", "corrected"), [(0, 1), (1, 0)])
def test_lamb_modes(put, mode, corrected):
    p, g = put(torch.randn(2, 300))
    twin, options = p.double(), {"eps_inside_sqrt": mode == 0, "bias_correction": corrected}
    twin.grad = g.double()
    references.Lamb([twin], lr=0.1, eps=1e-3, weight_decay=0.1, **options).step()
    lamb_step(p, NO_COPY, *put(torch.zeros(2, 300)), g, mode=mode, corrected=corrected)
    torch.testing.assert_close(p.double(), twin, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("size", "param", "grad", "limits", "ratio"),
    [
        (5, 1e-3, 1, (3.0, 2.0), 2),
        (5, 1e3, 1, (3.0, 2.0), 3),
        (5, 0, 1, (3.0, 2.0), 1),
        (0, 1, 1, (3.0, 2.0), 1),
    ],
)
def test_lambs_ratio_is_clamped_unless_a_norm_is_zero(put, size, param, grad, limits, ratio):
    p, m, v, g = (put(torch.full([size], float(value))) for value in (param, 0, 0, grad))
    assert lamb_step(p, NO_COPY, m, v, g, limits=limits).item() == ratio


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        ({"mode": 2}, ValueError, "mode must be 0"),
        ({"scale": 0.0}, ValueError, "cannot be zero"),
        ({"limits": (0.01, 10.0)}, ValueError, "must be at most max_coeff"),
        ({"copy": lambda p: p.half()[:2]}, ValueError, "the copy of the parameter must have"),
        ({"copy": torch.clone}, TypeError, "the copy .* must be float16 or bfloat16"),
        ({"v": torch.Tensor.bfloat16}, TypeError, "exp_avg_sq .* must be float32"),
        ({"m": lambda p: p}, ValueError, "share memory"),
    ],
    ids=["mode", "scale", "limits", "copy shape", "copy dtype", "state dtype", "overlap"],
)
def test_lamb_refuses_before_it_writes(gpu, spoil, error, message):
    good = gpu.on_gpu(torch.ones(4, 5))
    arguments = dict(zip("pmvg", good, strict=True)) | {"copy": NO_COPY}
    arguments |= {key: each(good[0]) if callable(each) else each for key, each in spoil.items()}
    with pytest.raises(error, match=message):
        lamb_step(**arguments)
    assert_all(good, 1.0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_lion(put, dtype):
    sizes = [(1, 8), (2047, 8), (0, 8), (4104, 8), (4104, 3), (0, 8)]
    columns = [[guarded(put, size, dtype, offset) for size, offset in sizes] for _ in range(3)]
    lists = [[tensor.normal_() for tensor, _ in column] for column in columns]
    g, p, m = (torch.cat(column).double() for column in lists)
    multi_tensor_lion(65536, None, lists, 0.125, 0.75, 0.875, 1, 0.25)
    wanted = g, p - 0.125 * (0.25 * p + (0.75 * m + 0.25 * g).sign()), 0.875 * m + 0.125 * g
    for column, want in zip(lists, wanted, strict=True):
        rtol = torch.finfo(dtype).eps / 2 + 5e-7
        torch.testing.assert_close(torch.cat(column).double(), want, rtol=rtol, atol=5e-7)
    assert_all(torch.cat([guard() for column in columns for _, guard in column]), 7.0)
