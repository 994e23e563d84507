"""ZeRO-3 with `reflow` trains as plain offload does."""

import copy
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.runtime.reflow import reflow_stage3
from deepspeed.runtime.reflow.reflow_cpu_adam import ReflowCPUAdam

from tests.workflows import engines, problem, references

pytestmark = [pytest.mark.usefixtures("one_rank"), pytest.mark.launches_nothing]


@pytest.fixture
def start(monkeypatch):
    """Starts engines, and ends them with the test, as Reflow pins the main thread until then."""
    accelerator = deepspeed.get_accelerator()
    if accelerator.Event is None:  # Reflow records events, of which the CPU accelerator has none.
        with_events = mock.Mock(wraps=accelerator, Event=mock.Mock)
        monkeypatch.setattr(reflow_stage3, "get_accelerator", lambda: with_events)
        monkeypatch.setattr(accelerator, "is_fp16_supported", lambda: True)
    started = []

    def start(rule, dtype, reflow, model=None, *, clip=0, accumulation=1, **zero):
        config = engines.config(3, offload=True, dtype=dtype, clip=clip, rule=rule)
        config["timers"] = {"throughput": {"enabled": False}}  # Under Reflow, it needs a stream.
        config["gradient_accumulation_steps"] = accumulation
        config["zero_optimization"] |= zero | ({} if reflow is None else {"reflow": reflow})
        started.append(engines.start(config, model))
        return started[-1]

    yield start
    for engine in reversed(started):
        engine.destroy()


@pytest.mark.parametrize(
    ("rule", "dtype", "clip"),
    [("AdamW", torch.bfloat16, 1.0), ("Adam", torch.float16, 0), ("Lion", torch.bfloat16, 0)],
    ids=str,
)
def test_training_follows_the_rule(start, calls, rule, dtype, clip):
    engine = start(rule, dtype, {}, clip=clip)
    engines.train(engine, problem.batches())
    problem.assert_close(engines.weights(engine), references.trained(rule, clip=clip))
    name = rule.lower().removesuffix("w")
    passes = {f"reflow_cpu_{name}.reflow_{name}_update_{it}_halfgrad" for it in ("params", "state")}
    assert passes <= calls


def test_micro_batches_add_up(start, calls):
    """The op adds those between the first and the last. To the reference, each is a rank's."""
    engine = start("AdamW", torch.bfloat16, {}, accumulation=4)
    ranks = [problem.batches(rank) for rank in range(4)]
    engines.train(engine, [batch for step in zip(*ranks, strict=True) for batch in step])
    problem.assert_close(engines.weights(engine), references.trained("AdamW", *ranks))
    assert "reflow_cpu_adam.reflow_bf16_accumulate" in calls


def test_resuming_gives_the_bits_of_not_stopping(start, tmp_path):
    unbroken, resumed = engines.train_with_and_without_a_stop(
        lambda: start("AdamW", torch.bfloat16, {"pin_main_thread": False}), tmp_path
    )
    problem.assert_identical(resumed, unbroken)


def test_a_copy_of_the_optimizer_is_not_given_the_plain_op(calls):
    assert not hasattr(copy.deepcopy(ReflowCPUAdam([torch.ones(1)])), "ds_opt_adam")


class Wide(torch.nn.Sequential):
    """Its matrices are each over two chunks of 1 MiB, and its gradients depend on its weights."""

    def __init__(self):
        torch.manual_seed(0)
        linear = torch.nn.Linear
        super().__init__(linear(1031, 1200), torch.nn.Tanh(), linear(1200, 1031))

    def forward(self, batch):
        batch = batch.to(self[0].bias)
        return (super().forward(batch) - batch).float().square().mean()


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    ("rule", "dtype", "reflow", "zero", "is_batched"),
    [
        ("AdamW", torch.bfloat16, {}, {}, True),
        ("Lion", torch.float16, {}, {}, True),
        ("AdamW", torch.float16, {"bucketwise_cores_per_worker": 1}, {}, False),
        ("AdamW", torch.bfloat16, {}, {"offload_param": {"device": "cpu"}}, False),
    ],
    ids=["AdamW", "Lion", "several workers", "offloaded parameters"],
)
def test_the_bits_are_those_of_plain_offload(start, calls, rule, dtype, reflow, zero, is_batched):
    batches = torch.randn(6, problem.ROWS, 1031)
    runs = []
    for options in (None, reflow | {"h2d_chunk_size_mib": 1, "main_thread_cores": 1}):
        engine = start(rule, dtype, options, Wide(), reduce_bucket_size=1_300_000, **zero)
        engines.train(engine, batches)
        runs.append(engines.weights(engine))
    problem.assert_identical(*runs)
    assert not torch.equal(runs[0]["0.weight"], Wide()[0].weight.to(dtype).float())
    assert any(call.endswith(".ReadyWork") for call in calls) == is_batched
