"""DeepSpeed makes the optimizer from a block in its config, and that runs on opkiln's op."""

import deepspeed
import pytest
import torch

from tests.workflows import engines, problem, references

pytestmark = pytest.mark.usefixtures("one_rank")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def check(rule, stage, dtype, *, clip=0, offload=False):
    config = engines.config(stage, rule=rule, dtype=DTYPES[dtype], clip=clip, offload=offload)
    engine = engines.start(config)
    engines.train(engine, problem.batches())
    assert {param.dtype for param in engine.parameters()} == {DTYPES[dtype]}
    problem.assert_close(engines.weights(engine), references.trained(rule, clip=clip))


@pytest.mark.parametrize(
    ("rule", "stage", "dtype", "function"),
    [
        ("Adam", 1, "fp32", "fused_adam.multi_tensor_adam"),
        ("AdamW", 2, "bf16", "fused_adam.multi_tensor_adam"),
        ("AdamW", 3, "fp32", "fused_adam.multi_tensor_adam"),
        ("Lion", 3, "bf16", "fused_lion.multi_tensor_lion"),
        ("Lamb", 0, "fp32", "fused_lamb.together"),
    ],
)
def test_on_the_gpu(calls, assert_launched, rule, stage, dtype, function):
    check(rule, stage, dtype)
    assert function in calls
    assert_launched(rule)


def test_lamb_unscales_fp16_gradients(calls, assert_launched, monkeypatch):
    # The CPU accelerator's answer depends on the processor.
    monkeypatch.setattr(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True)
    engine = engines.start(engines.config(0, rule="Lamb", dtype=torch.float16))
    batches = problem.batches()
    for batch in batches:
        # Without ZeRO, 0.20.3's engine.backward leaves out the loss scale that its step divides by.
        engine.backward(engine(batch) * engine.optimizer.loss_scale_config.cur_scale)
        engine.step()
    # DeepSpeed's wrapper creates the state with a step of its own, on gradients of zero.
    expected = references.trained("Lamb", [torch.zeros_like(batches[0]), *batches])
    problem.assert_close(engines.weights(engine), expected)
    assert "fused_lamb.together" in calls
    assert_launched("Lamb")


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("rule", "stage", "dtype", "function"),
    [
        ("Adam", 1, "bf16", "cpu_adam.adam_update"),
        ("AdamW", 2, "fp32", "cpu_adam.adam_update"),
        ("AdamW", 3, "fp32", "cpu_adam.adam_update"),
        ("Lion", 2, "bf16", "cpu_lion.lion_update"),
        ("Adagrad", 2, "fp32", "cpu_adagrad.adagrad_update"),
    ],
)
def test_offloaded(calls, rule, stage, dtype, function):
    check(rule, stage, dtype, offload=True)
    assert function in calls


@pytest.mark.launches_nothing
def test_stage_3_leaves_clipping_to_the_offloaded_update(gpu, calls):
    check("AdamW", 3, "bf16", offload=True, clip=1.0)
    # DeepSpeed asks for the bf16 copy only if the model is on another device than the optimizer.
    suffix = "" if gpu.device.type == "cpu" else "_copy"
    assert f"cpu_adam.adam_update_scaled{suffix}" in calls


@pytest.mark.launches_nothing
def test_the_copying_update_in_pieces_gives_the_bits_of_one_whole_update(calls):
    """Drives DeepSpeedCPUAdam as stage 3 does on a GPU, with a sub-group of several pieces."""
    size = 70_001
    start, grad = torch.randn(size), torch.randn(size)
    pieces, whole, expected = (start.clone(), start.clone(), start.double())
    pieces.grad, whole.grad, expected.grad = grad, grad, grad.double() * 0.3
    options, copy = references.OPTIONS["AdamW"], torch.zeros(size, dtype=torch.bfloat16)
    counts = []

    def destination(_, first, count):
        counts.append(count)
        return copy[first : first + count]

    torch.optim.AdamW([expected], **options).step()
    deepspeed.ops.adam.DeepSpeedCPUAdam([whole], **options).step(grad_scale=0.3)
    deepspeed.ops.adam.DeepSpeedCPUAdam([pieces], **options).step(
        grad_scale=0.3, bf16_copy=(1000, destination, lambda *_: None)
    )
    assert "cpu_adam.adam_update_scaled_copy" in calls
    assert len(counts) > 1
    problem.assert_close(pieces, expected)
    problem.assert_identical([pieces, copy], [whole, whole.bfloat16()])


@pytest.mark.parametrize(
    ("stage", "offload", "function"),
    [
        (3, False, "fused_adam.multi_tensor_adam"),
        pytest.param(2, True, "cpu_adam.adam_update", marks=pytest.mark.launches_nothing),
    ],
)
def test_resuming_gives_the_bits_of_not_stopping(calls, tmp_path, stage, offload, function):
    def start():
        config = engines.config(stage, rule="AdamW", dtype=torch.bfloat16, offload=offload)
        return engines.start(config)

    unbroken, resumed = engines.train_with_and_without_a_stop(start, tmp_path)
    assert function in calls
    problem.assert_identical(resumed, unbroken)
    problem.assert_close(resumed, references.trained("AdamW"))
