"""Lightning's DeepSpeed strategy, in bf16 at stage 2 and with clipping, as OpenFold trains."""

import pytest
import pytorch_lightning as lightning
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import deepspeed as strategies

from tests.workflows import engines, problem, references

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.fixture(autouse=True)
def accept_the_mock(gpu, monkeypatch):
    """The strategy refuses anything but CUDA. On a real GPU, nothing is patched."""
    if gpu.device.type == "cpu":
        monkeypatch.setattr(strategies, "CUDAAccelerator", lightning.accelerators.CPUAccelerator)
        monkeypatch.setattr(strategies, "_validate_device_index_selection", lambda devices: None)
        monkeypatch.setattr(strategies.DeepSpeedStrategy, "root_device", torch.device("cpu", 0))


class Module(lightning.LightningModule):
    def __init__(self, front_end):
        super().__init__()
        self.model = problem.Model()
        self.front_end = front_end

    def training_step(self, batch):
        return self.model(batch)

    def configure_optimizers(self):
        return self.front_end(problem.groups(self.model), **references.OPTIONS["AdamW"])

    def on_train_end(self):
        """Afterwards, Lightning moves the model off the GPU."""
        weights = engines.weights(self.trainer.strategy.deepspeed_engine)
        self.result = {name.removeprefix("model."): weight for name, weight in weights.items()}


def check(gpu, directory, front_end, *, offload):
    trainer = lightning.Trainer(
        accelerator=gpu.device.type,
        devices=1,
        strategy=strategies.DeepSpeedStrategy(config=engines.config(2, offload=offload, clip=0.1)),
        precision="bf16-mixed",
        # Left to detect a cluster, Lightning starts MPI wherever mpi4py is installed.
        plugins=LightningEnvironment(),
        max_epochs=1,
        default_root_dir=directory,
        use_distributed_sampler=False,
        barebones=True,
    )
    module = Module(front_end)
    rows = torch.utils.data.DataLoader(torch.cat(problem.batches()), batch_size=problem.ROWS)
    trainer.fit(module, rows)
    assert {param.dtype for param in module.parameters()} == {torch.bfloat16}
    problem.assert_close(module.result, references.trained("AdamW", clip=0.1))


def test_with_fused_adam(gpu, calls, assert_launched, tmp_path):
    check(gpu, tmp_path, FusedAdam, offload=False)
    assert "fused_adam.multi_tensor_adam" in calls
    assert_launched("AdamW")


@pytest.mark.launches_nothing
def test_with_offload(gpu, calls, tmp_path):
    check(gpu, tmp_path, DeepSpeedCPUAdam, offload=True)
    assert "cpu_adam.adam_update" in calls
