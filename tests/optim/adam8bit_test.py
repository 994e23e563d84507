"""8-bit Adam against a reference that follows bitsandbytes' description of its format."""

import copy
from pathlib import Path

import pytest
import torch

import opkiln.optim
from opkiln.optim import Adam8bit, AdamW8bit
from tests.support.tensors import DTYPES, laid_out

NEST = "__bnb_optimizer_quant_state__"
SAVED = Path(__file__).with_name("state_dicts") / "adamw8bit" / "0.2.0.pt"


def levels(is_signed):
    values = [0.0, 1.0]
    for decade in range(7):
        cells = 2 ** (decade + (not is_signed))
        middles = [10.0 ** (decade - 6) * (0.1 + 0.9 * (at + 0.5) / cells) for at in range(cells)]
        values += middles + [-each for each in middles if is_signed]
    return torch.tensor(sorted(values), dtype=torch.float64)


LEVELS = {"1": levels(True), "2": levels(False)}


def stored(optimizer, index=0):
    """Returns each moment's codes, and the scale of each element."""
    nest = optimizer.state_dict()["state"][index][NEST]
    size = nest["state1"].numel()
    return [
        (
            nest[f"state{n}"].cpu().flatten().long(),
            nest[f"absmax{n}"].cpu().double().repeat_interleave(256)[:size],
        )
        for n in LEVELS
    ]


def moments(optimizer):
    pairs = zip(LEVELS.values(), stored(optimizer), strict=True)
    return [table[codes] * scales for table, (codes, scales) in pairs]


def wide_gradient(shape):
    """Its sizes span all of the code's decades."""
    return torch.randn(shape) * 10 ** (-5 * torch.rand(shape))


@pytest.mark.parametrize(
    ("dtype", "layout", "shape"),
    [
        *((dtype, "contiguous", (4096 + 259,)) for dtype in DTYPES),
        (torch.bfloat16, "offset", (17000,)),
        (torch.float32, "transposed", (70, 65)),
    ],
    ids=str,
)
def test_each_step_follows_the_formula_and_stores_a_neighbouring_level(put, dtype, layout, shape):
    param = laid_out(put(torch.randn(shape).to(dtype)), layout).requires_grad_()
    optimizer, (m, v) = AdamW8bit([param], 0.1, (0.8, 0.9), 1e-3, 0.5), (0, 0)
    for step in (1, 2, 3):
        grad, before = wide_gradient(shape).to(dtype), param.detach().cpu().double().flatten()
        param.grad = put(grad)
        optimizer.step()
        g = grad.double().flatten()
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        direction = m / (1 - 0.8**step) / ((v / (1 - 0.9**step)).sqrt() + 1e-3)
        expected = 0.95 * before - 0.1 * direction
        rounding = torch.finfo(dtype).eps / 2 + 1e-6
        actual = param.detach().cpu().double().flatten()
        torch.testing.assert_close(actual, expected, rtol=rounding, atol=1e-6)

        for exact, table, (codes, scales) in zip(
            (m, v), LEVELS.values(), stored(optimizer), strict=True
        ):
            largest = torch.stack([each.max() for each in exact.abs().split(256)])
            torch.testing.assert_close(scales[::256], largest, rtol=1e-5, atol=0)
            around = torch.cat([torch.tensor([-1.01]), table, torch.tensor([1.01])])
            share = exact / scales
            assert ((around[codes] <= share + 1e-6 * share.abs()) | (share == 0)).all()
            assert (share - 1e-6 * share.abs() <= around[codes + 2]).all()
        m, v = moments(optimizer)
        assert (v[g != 0] > 0).all()


def test_a_slow_second_moment_does_not_stick_to_its_level(gpu):
    """Half of the gradients stop. A step takes their moment under a third of the way to a level."""
    param = gpu.on_gpu(torch.zeros(4096)).requires_grad_()
    optimizer, param.grad = Adam8bit([param], betas=(0.9, 0.998)), torch.ones_like(param)
    optimizer.step()
    param.grad[::2], param.grad[1::2] = 0, 0.002**0.5
    for _ in range(20):
        optimizer.step()
    assert moments(optimizer)[1][::2].mean() / 0.002 == pytest.approx(0.998**20, abs=2e-3)


@pytest.mark.parametrize("size", [0, 4095])
def test_small_parameters_and_chosen_groups_keep_wide_moments(gpu, size):
    shapes = [size], [5000], [5000]
    ours, theirs = ([gpu.on_gpu(torch.ones(it)).requires_grad_() for it in shapes] for _ in "ab")
    groups = [{"params": ours[::2]}, {"params": ours[1:2], "state_dtype": torch.float32}]
    optimizers = AdamW8bit(groups, max_grad_norm=1.0), torch.optim.AdamW(theirs)
    for _ in range(2):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        for each in optimizers:
            each.step()
    torch.testing.assert_close(ours[:2], theirs[:2])
    torch.testing.assert_close(
        optimizers[0].state[ours[1]]["state1"], optimizers[1].state[theirs[1]]["exp_avg"]
    )
    dtypes = [optimizers[0].state[each]["state1"].dtype for each in ours]
    assert dtypes == [torch.float32, torch.float32, torch.uint8]


def test_stochastic_rounding_lets_small_updates_add_up(gpu):
    param = gpu.on_gpu(torch.ones(8192).bfloat16()).requires_grad_()
    optimizer, param.grad = (
        Adam8bit([param], 1e-3, stochastic_rounding=True),
        torch.ones_like(param),
    )
    for _ in range(4):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(0.996, abs=2e-4)


def trained(put, steps, optimizer=None, **options):
    generator = torch.Generator().manual_seed(steps)
    if optimizer is None:
        params = [put(torch.ones(shape).bfloat16()).requires_grad_() for shape in ([65, 64], [7])]
        optimizer = AdamW8bit(params, 0.01, **options)
    for _ in range(steps):
        for param in optimizer.param_groups[0]["params"]:
            param.grad = put(torch.randint(-8, 9, param.shape, generator=generator).bfloat16())
        optimizer.step()
    return optimizer


def test_it_resumes_bit_for_bit(put, tmp_path):
    first = trained(put, 2, stochastic_rounding=True, max_grad_norm=3.0, seed=5)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second = AdamW8bit([put(each).requires_grad_() for each in first.param_groups[0]["params"]])
    second.load_state_dict(torch.load(tmp_path / "state.pt", map_location="cpu", weights_only=True))
    runs = [trained(put, 3, each) for each in (copy.deepcopy(first), first, second)]
    results = [(each.param_groups[0]["params"], each.state_dict()["state"]) for each in runs]
    torch.testing.assert_close(results[:2], results[1:], rtol=0, atol=0)


def test_the_saved_state_of_0_2_0_loads_whole_and_goes_on(gpu):
    saved = torch.load(SAVED, weights_only=True)
    optimizer = AdamW8bit([gpu.on_gpu(each).requires_grad_() for each in saved["params"]])
    optimizer.load_state_dict(saved["optimizer"])
    loaded, exactly = optimizer.state_dict(), {"rtol": 0, "atol": 0, "check_device": False}
    assert loaded["param_groups"] == saved["optimizer"]["param_groups"]
    torch.testing.assert_close(loaded["state"], saved["optimizer"]["state"], **exactly)
    params = trained(gpu.on_gpu, 1, optimizer).param_groups[0]["params"]
    torch.testing.assert_close(params, saved["after_a_step"], check_device=False)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("absmax1", torch.ones(3), "must have 17 scales"),
        ("absmax2", None, "must be a tensor of floats"),
        ("qmap1", torch.linspace(-1, 1, 256), "not bitsandbytes' dynamic codebook"),
        ("state2", torch.zeros(65, 64), "must be a tensor of torch.uint8"),
        ("state1", torch.zeros(64, 65, dtype=torch.uint8), "is it from another model"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(gpu, key, value, message):
    optimizer = trained(gpu.on_gpu, 1)
    before, saved = copy.deepcopy(optimizer.state_dict()), trained(gpu.on_gpu, 2).state_dict()
    saved["state"][0][NEST][key] = value
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"])
    with pytest.raises(ValueError, match="lacks exp_avg"):
        opkiln.optim.AdamW(optimizer.param_groups[0]["params"]).load_state_dict(before)


def test_scales_of_the_wrong_size_are_refused_before_any_launch(gpu):
    optimizer = trained(gpu.on_gpu, 1)
    entries = optimizer.state[optimizer.param_groups[0]["params"][0]]
    entries["absmax"] = entries["absmax"][:-1]
    with pytest.raises(ValueError, match=r"absmax of .* must have the shape \(17, 2\)"):
        optimizer.step()


def test_a_skipped_step_and_a_captured_one(gpu):
    optimizer = trained(gpu.on_gpu, 1)
    twin = copy.deepcopy(optimizer)
    for ours, theirs in zip(
        *(it.param_groups[0]["params"] for it in (twin, optimizer)), strict=True
    ):
        ours.grad = theirs.grad
    optimizer.found_inf = gpu.on_gpu(torch.ones(()))
    optimizer.step()
    del optimizer.found_inf
    with gpu.capture() as replay:
        optimizer.step()
    replay(), twin.step()
    torch.testing.assert_close(
        *(it.state_dict()["state"] for it in (optimizer, twin)), rtol=0, atol=0
    )


@pytest.mark.real_gpu
def test_more_than_2_to_the_31_elements(gpu):
    param = torch.ones(2**31 + 8, dtype=torch.bfloat16, device=gpu.device, requires_grad=True)
    optimizer, param.grad = Adam8bit([param], 0.1), torch.ones_like(param)
    param.grad[-8:] = 3
    optimizer.step()
    assert param[[0, 2**31 - 1, 2**31, -1]].tolist() == [0.8984375] * 4
    scales = optimizer.state[param]["absmax"][[0, -2, -1], 0]
    assert scales.tolist() == pytest.approx([0.1, 0.1, 0.3])
