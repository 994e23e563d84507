"""What all five optimizers have in common, on the GPU and on the host."""

import inspect
import math

import pytest
import torch

import opkiln.optim
from tests.support import references
from tests.support.adam import DTYPES, assert_all
from tests.support.training import (
    assert_same_bits,
    clones,
    everything,
    give_gradients,
    keys_of,
    params_of,
    random_params,
    train,
)

NAMES = list(references.BY_NAME)
CASES = [
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "eps": 1e-3, "maximize": True}),
    ("Adagrad", {"initial_accumulator_value": 2.0}),
    ("Lion", {}),
    ("Lion", {"betas": (0.7, 0.8), "weight_decay": 0.1, "maximize": True}),
    ("Lamb", {}),
    ("Lamb", {"weight_decay": 0.1, "eps": 1e-2, "eps_inside_sqrt": True, "maximize": True}),
    ("Lamb", {"bias_correction": False, "min_coeff": 0.2, "max_coeff": 0.3}),
]
FORMATS = [(dtype, dtype) for dtype in DTYPES] + [
    (torch.float32, torch.bfloat16),
    (torch.float16, torch.float32),
    (torch.bfloat16, torch.float32),
]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_many_steps_follow_float64(put, name, options):
    params = random_params(put)
    ours = getattr(opkiln.optim, name)(params, lr=0.05, **options)
    plain, exact = (
        references.BY_NAME[name](clones(params, dtype), lr=0.05, **options)
        for dtype in (torch.float32, torch.float64)
    )
    train([ours, plain, exact], steps=10)
    for key in keys_of(exact):
        errors = [(everything(each, key) - everything(exact, key)).norm() for each in (ours, plain)]
        assert errors[0] <= 2 * errors[1], key


@pytest.mark.parametrize(("dtype", "state_dtype"), FORMATS, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_a_step_is_the_float64_one_rounded_to_each_dtype(put, name, dtype, state_dtype):
    params = random_params(put, dtype)
    chosen = None if state_dtype == dtype else state_dtype
    ours = getattr(opkiln.optim, name)(params, lr=0.05, weight_decay=0.1, state_dtype=chosen)
    exact = references.BY_NAME[name](clones(params, torch.float64), lr=0.05, weight_decay=0.1)
    give_gradients([ours, exact], scale=30)  # So that squares do not underflow in float16.
    for param in params_of(ours) + params_of(exact):
        param.grad.masked_fill_(param.grad.abs() < 4, 8)
    ours.step()
    exact.step()
    for key in set(keys_of(exact)) - {"step"}:
        assert key is None or ours.state[params[0]][key].dtype == state_dtype
        rtol = torch.finfo(state_dtype if key else dtype).eps / 2 + 5e-7
        # LAMB's second pass steps along the moments as they were stored.
        atol = 0.05 * torch.finfo(state_dtype).eps * 2 if name == "Lamb" and not key else 0
        actual, wanted = everything(ours, key), everything(exact, key)
        torch.testing.assert_close(actual, wanted, rtol=rtol, atol=atol + 5e-7)


@pytest.mark.parametrize(("dtype", "state_dtype"), FORMATS[3:], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_operands_of_different_widths_at_any_offset(put, name, dtype, state_dtype):
    buffer = put(torch.full([8, 4128], 7.0, dtype=dtype))
    views = [row[offset : offset + 4100].normal_() for offset, row in enumerate(buffer)]
    ours, aligned = (
        getattr(opkiln.optim, name)(params, lr=0.05, state_dtype=state_dtype)
        for params in (views, clones(views))
    )
    train([ours, aligned], steps=2)
    # Alignment decides which thread adds which of LAMB's squares.
    tolerance = torch.finfo(dtype).eps * (name == "Lamb")
    torch.testing.assert_close(
        everything(ours), everything(aligned), rtol=tolerance, atol=tolerance
    )
    for offset, row in enumerate(buffer):
        assert_all(torch.cat([row[:offset], row[offset + 4100 :]]), 7.0)


@pytest.mark.parametrize("name", NAMES)
def test_one_optimizer_for_the_gpu_and_the_host(gpu, name):
    params = [*random_params(gpu.on_host), *random_params(gpu.on_gpu)]
    params[1::2] = params[1::2][::-1]
    lr = gpu.on_gpu(torch.tensor(0.05))
    ours = getattr(opkiln.optim, name)(params, lr=lr)
    exact = references.BY_NAME[name](clones(params, torch.float64), lr=0.05)
    train([ours, exact], steps=3)
    torch.testing.assert_close(everything(ours), everything(exact), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_schedulers_and_grad_scaler(put, name):
    (param,) = random_params(put, shapes=[(300,)])
    ours = getattr(opkiln.optim, name)([param], lr=0.1)
    exact = references.BY_NAME[name](clones([param], torch.float64), lr=0.1)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (ours, exact)]
    scaler = torch.amp.GradScaler(param.device.type, init_scale=1024.0)
    for overflows in (False, True, False):
        give_gradients([ours, exact])
        slope, param.grad = param.grad * (math.inf if overflows else 1), None
        scaler.scale((param * slope).sum()).backward()
        param.grad = put(param.grad)
        scaler.step(ours)
        scaler.update()
        if not overflows:
            exact.step()
            for scheduler in schedulers:
                scheduler.step()
    torch.testing.assert_close(everything(ours), everything(exact), rtol=1e-6, atol=1e-6)
    assert ours.state[param]["step"].item() == 2


@pytest.mark.parametrize("name", NAMES)
def test_a_replayed_step_with_every_option_is_an_eager_one(gpu, name):
    params = random_params(gpu.on_gpu, torch.bfloat16)
    options = {"lr": 0.05, "max_grad_norm": 1.0, "stochastic_rounding": True}
    captured, eager = (getattr(opkiln.optim, name)(clones(params), **options) for _ in range(2))
    give_gradients([captured])
    with gpu.capture() as replay:
        captured.step()
    for _ in range(3):
        give_gradients([eager])
        for into, source in zip(params_of(captured), params_of(eager), strict=True):
            into.grad.copy_(source.grad)
        replay()
        eager.step()
    assert_same_bits(captured, eager)


def test_a_capture_refuses_parameters_on_the_host(gpu):
    optimizer = opkiln.optim.Lion(random_params(gpu.on_gpu) + random_params(gpu.on_host))
    train([optimizer], steps=1)
    before = everything(optimizer)
    with gpu.capture(), pytest.raises(ValueError, match="cannot replay the update of CPU"):
        optimizer.step()
    assert torch.equal(everything(optimizer), before)


def test_a_compiled_model_and_training_step(gpu):
    models = [torch.nn.Linear(8, 4, device=gpu.device) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    ours, theirs = (
        opkiln.optim.AdamW(models[0].parameters()),
        torch.optim.AdamW(models[1].parameters()),
    )

    def train_step(model, optimizer, batch):
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()

    backend = "inductor" if gpu.device.type == "cuda" else "aot_eager"  # The mock has no compiler.
    compiled_model = torch.compile(models[0], backend=backend, fullgraph=True)
    for step in [train_step, torch.compile(train_step, backend=backend)] * 2:
        batch = torch.randn(3, 8, device=gpu.device)
        step(compiled_model, ours, batch)
        train_step(models[1], theirs, batch)
    torch.testing.assert_close(everything(ours), everything(theirs), rtol=1e-5, atol=1e-6)


def test_fused_false_leaves_unscaling_to_the_scaler_as_lightnings_clipping_needs(gpu):
    (param,) = random_params(gpu.on_gpu, shapes=[(3,)])
    optimizer, scaler = (
        opkiln.optim.AdamW([param], fused=False),
        torch.amp.GradScaler(param.device.type),
    )
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert_all(param.grad, 1.0)


def test_lion_leaves_a_zero_alone_and_shows_a_nan(put):
    param = put(torch.tensor([1.0, 1.0, 1.0, 1.0, -math.inf]))
    param.grad = put(torch.tensor([0.0, -0.0, 1e-30, math.nan, 1.0]))
    opkiln.optim.Lion([param], lr=0.25, weight_decay=1e-9).step()
    expected = torch.tensor([1.0, 1.0, 0.75, math.nan, -math.inf])
    torch.testing.assert_close(param.cpu(), expected, equal_nan=True)


def test_lamb_has_a_ratio_for_each_of_many_parameters(put):
    shapes = [(1 + index % 7,) for index in range(500)] + [(0,), (600_000,)]
    params = random_params(put, shapes=shapes)
    params[3].detach().zero_()
    params[-1] = put(torch.randn(1200, 1000))[:, ::2]  # This one goes through a copy.
    ours = opkiln.optim.Lamb(params, lr=0.05)
    exact = references.Lamb(clones(params, torch.float64), lr=0.05)
    train([ours, exact], steps=1)
    torch.testing.assert_close(everything(ours), everything(exact), rtol=1e-6, atol=1e-6)


@pytest.mark.real_gpu
def test_norms_over_more_than_2_to_the_31_elements(gpu):
    param = torch.ones(2**31 + 8, dtype=torch.bfloat16, device=gpu.device)
    param.grad = torch.ones_like(param)
    param.grad[-1] = 2**15.5  # The last row, of 8 elements, holds half of the sum of squares.
    optimizer = opkiln.optim.Lamb([param], lr=0.25, betas=(0.0, 0.0), eps=0.0, max_grad_norm=2**15)
    optimizer.step()
    assert [bound.item() for bound in param.aminmax()] == [0.75] * 2
    assert optimizer.state[param]["exp_avg"][2**31].item() == 0.5


@pytest.mark.launches_nothing
@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad"])
def test_arguments_are_torchs(gpu, name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(m, name)).parameters.values()
        ]
        for m in (opkiln.optim, torch.optim)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.launches_nothing
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "learning rate|lr must be at least 0"),
        ({"weight_decay": math.nan}, "weight_decay"),
        ({"max_grad_norm": -1}, "max_grad_norm must be"),
        ({"max_grad_norm": math.nan}, "max_grad_norm must be"),
        ({"state_dtype": torch.float16}, "underflows"),
        ({"state_dtype": "bf16"}, "state_dtype must be"),
        ({"seed": -1}, "seed must be"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused(gpu, name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(opkiln.optim, name)(random_params(gpu.on_gpu), **options)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    "options", [{"differentiable": True}, {"max_grad_norm": 1.0}, {"betas": (0.9, 1.0)}], ids=str
)
def test_a_bad_group_is_not_added(gpu, options):
    optimizer = opkiln.optim.Lion(random_params(gpu.on_gpu))
    with pytest.raises(ValueError, match=r"differentiable|every group|beta2"):
        optimizer.add_param_group({"params": random_params(gpu.on_gpu), **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.launches_nothing
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("dtype", "spoil", "options", "message"),
    [
        (
            torch.float32,
            torch.Tensor.to_sparse,
            {},
            r"grad of .*\[0\] must be dense, not torch.sparse",
        ),
        (torch.complex64, torch.clone, {}, r"\[0\] must be .*, not torch.complex64"),
        (torch.float16, torch.clone, {"state_dtype": torch.bfloat16}, "its state_dtype must be"),
        (torch.float16, torch.clone, {"stochastic_rounding": True}, "is for bfloat16"),
    ],
)
def test_what_no_kernel_takes_is_refused_by_name(gpu, name, dtype, spoil, options, message):
    param = torch.ones(3, dtype=dtype, device=gpu.device)
    param.grad = spoil(torch.ones_like(param))
    optimizer = getattr(opkiln.optim, name)([param], **options)
    with pytest.raises(TypeError, match=message):
        optimizer.step()
    assert not optimizer.state
    assert (param == 1).all()
