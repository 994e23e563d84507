"""An optimizer of opkiln.optim given to `deepspeed.initialize`, with no flag in the config."""

import pytest
import torch

import opkiln.optim
from tests.workflows import engines, problem, references

pytestmark = pytest.mark.usefixtures("one_rank")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def start(gpu, rule, config, **options):
    model = problem.Model().to(gpu.device)
    kind = getattr(opkiln.optim, rule)
    optimizer = kind(problem.groups(model), **references.OPTIONS[rule], **options)
    engine = engines.start(config, model, optimizer)
    stepped = engine.optimizer.optimizer if engine.zero_optimization() else engine.optimizer
    assert stepped is optimizer
    return engine


def check(gpu, rule, stage, dtype, *, offload=False, clip=0):
    config = engines.config(stage, dtype=DTYPES[dtype], offload=offload, clip=clip)
    engine = start(gpu, rule, config)
    engines.train(engine, problem.batches())
    problem.assert_close(engines.weights(engine), references.trained(rule, clip=clip))
    return engine


@pytest.mark.parametrize(
    ("rule", "stage", "dtype"),
    [
        ("Adam", 1, "bf16"),
        ("AdamW", 3, "bf16"),
        ("Adagrad", 2, "fp32"),
        ("Adagrad", 3, "fp32"),
        ("Lion", 2, "bf16"),
        ("Lamb", 0, "fp32"),
    ],
)
def test_on_the_gpu(gpu, calls, assert_launched, rule, stage, dtype):
    check(gpu, rule, stage, dtype)
    assert_launched(rule)
    assert not any("update" in call or "multi_tensor" in call for call in calls)


@pytest.mark.launches_nothing
@pytest.mark.usefixtures("offloaded")
@pytest.mark.parametrize(
    ("rule", "stage", "dtype"),
    [
        ("Adam", 3, "fp32"),
        ("AdamW", 2, "bf16"),
        ("Adagrad", 1, "fp32"),
        ("Adagrad", 3, "bf16"),
        ("Lion", 3, "bf16"),
    ],
)
def test_offloaded(gpu, calls, rule, stage, dtype):
    engine = check(gpu, rule, stage, dtype, offload=True, clip=1.0)
    # State is kept for the host's flat copy of each group, and none is left on the GPU.
    assert [param.device.type for param in engine.optimizer.optimizer.state] == ["cpu", "cpu"]
    assert not any("update" in call or "multi_tensor" in call for call in calls)


@pytest.mark.parametrize(
    ("stage", "offload"),
    [(2, False), (3, False), pytest.param(2, True, marks=pytest.mark.launches_nothing)],
)
def test_resuming_with_rounded_state_gives_the_bits_of_not_stopping(
    gpu, request, tmp_path, stage, offload
):
    if offload:
        request.getfixturevalue("offloaded")
    started = []

    def start_engine():
        config = engines.config(stage, dtype=torch.bfloat16, offload=offload)
        # The second engine has another seed, so it agrees only by taking the checkpoint's.
        options = {"state_dtype": torch.bfloat16, "stochastic_rounding": True, "seed": len(started)}
        started.append(start(gpu, "AdamW", config, **options))
        return started[-1]

    unbroken, resumed = engines.train_with_and_without_a_stop(start_engine, tmp_path)
    problem.assert_identical(resumed, unbroken)
    states = started[-1].optimizer.optimizer.state.values()
    assert {state["exp_avg_sq"].dtype for state in states} == {torch.bfloat16}
    # Six steps of 1e-2, from moments with 8 bits.
    torch.testing.assert_close(
        resumed, references.trained("AdamW"), rtol=0, atol=5e-4, check_dtype=False
    )


@pytest.mark.launches_nothing
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    ("rule", "options", "advice"),
    [("Lamb", {}, "whole"), ("AdamW", {"max_grad_norm": 1.0}, "gradient_clipping")],
)
def test_a_norm_that_zero_would_split_is_refused(gpu, rule, options, advice, stage):
    with pytest.raises(ValueError, match=advice):
        start(gpu, rule, engines.config(stage), **options)
