"""Accelerate, and the Hugging Face Trainer on top of it. Neither is patched."""

import os

import accelerate
import pytest
import torch
import transformers

import opkiln.optim
from tests.workflows import engines, problem, references


@pytest.fixture(autouse=True)
def forget_shared_state(one_rank):
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()


def train(accelerator, rule, device, **options):
    model = problem.Model().to(device)
    kind = getattr(opkiln.optim, rule)
    ours = kind(problem.groups(model), **references.OPTIONS[rule], **options)
    model, optimizer = accelerator.prepare(model, ours)
    for batch in problem.batches():
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
    return model, ours


def test_without_deepspeed(gpu, assert_launched):
    del os.environ["LOCAL_RANK"]
    model, _ = train(accelerate.Accelerator(), "AdamW", gpu.device, max_grad_norm=1.0)
    problem.assert_close(problem.weights(model), references.trained("AdamW", clip=1.0))
    assert_launched("AdamW")


@pytest.mark.launches_nothing
@pytest.mark.usefixtures("offloaded")
@pytest.mark.parametrize("rule", ["Adam", "AdamW", "Adagrad", "Lion"])
def test_offload_keeps_our_optimizer(gpu, rule):
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=engines.config(2, offload=True))
    engine, ours = train(accelerate.Accelerator(deepspeed_plugin=plugin), rule, gpu.device)
    assert engine.optimizer.optimizer is ours
    problem.assert_close(engines.weights(engine), references.trained(rule))


class Recording(problem.Model):
    """Keeps its batches, as the Trainer chooses their rows."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, batch):
        self.seen.append(batch.float().cpu())
        return {"loss": super().forward(batch)}


@pytest.mark.launches_nothing
def test_the_trainer_with_offload(calls, tmp_path):
    """With no optimizer in the config, the Trainer makes torch's and Accelerate swaps that."""
    options = references.OPTIONS["AdamW"]
    arguments = transformers.TrainingArguments(
        tmp_path,
        deepspeed=engines.config(2, offload=True, clip="auto"),
        per_device_train_batch_size=problem.ROWS,
        num_train_epochs=1,
        learning_rate=options["lr"],
        lr_scheduler_type="constant",
        weight_decay=options["weight_decay"],
        adam_beta1=options["betas"][0],
        adam_beta2=options["betas"][1],
        adam_epsilon=options["eps"],
        max_grad_norm=1.0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = Recording()
    rows = [{"batch": row} for row in torch.cat(problem.batches())]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    assert "cpu_adam.adam_update" in calls
    assert len(model.seen) == len(problem.batches())
    expected = references.trained("AdamW", model.seen, clip=1.0)
    problem.assert_close(engines.weights(trainer.model_wrapped), expected)
