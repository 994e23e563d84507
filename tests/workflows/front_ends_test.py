"""Each of DeepSpeed's optimizer classes, used as a plain torch optimizer."""

import pytest
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion

from tests.workflows import problem, references


def check(front_end, rule, device, **options):
    model = problem.Model().to(device)
    optimizer = front_end(problem.groups(model), **references.OPTIONS[rule], **options)
    problem.train(model, optimizer, problem.batches())
    problem.assert_close(problem.weights(model), references.trained(rule))


@pytest.mark.parametrize(
    ("front_end", "rule", "function"),
    [
        (FusedAdam, "AdamW", "fused_adam.multi_tensor_adam"),
        (FusedLamb, "Lamb", "fused_lamb.together"),
        (FusedLion, "Lion", "fused_lion.multi_tensor_lion"),
    ],
)
def test_on_the_gpu(gpu, calls, assert_launched, front_end, rule, function):
    check(front_end, rule, gpu.device)
    assert function in calls
    assert_launched(rule)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("front_end", "rule", "options", "function"),
    [
        (DeepSpeedCPUAdam, "AdamW", {}, "cpu_adam.adam_update"),
        (DeepSpeedCPUAdam, "Adam", {"adamw_mode": False}, "cpu_adam.adam_update"),
        (DeepSpeedCPUAdagrad, "Adagrad", {}, "cpu_adagrad.adagrad_update"),
        (DeepSpeedCPULion, "Lion", {}, "cpu_lion.lion_update"),
    ],
)
def test_on_the_cpu(gpu, calls, front_end, rule, options, function):
    check(front_end, rule, "cpu", **options)
    assert function in calls


def test_the_tolerance_tells_adam_from_adamw_and_shows_a_wrong_option(gpu, calls):
    check(FusedAdam, "Adam", gpu.device, adam_w_mode=False)
    with pytest.raises(AssertionError, match="not close"):
        check(FusedAdam, "Adam", gpu.device)
    for change in [{"clip": 1}, {"weight_decay": 0.099}, {"eps": 1e-8}, {"betas": (0.8, 0.951)}]:
        with pytest.raises(AssertionError, match="not close"):
            problem.assert_close(references.trained("AdamW", **change), references.trained("AdamW"))
