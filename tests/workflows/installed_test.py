"""Workflows of several processes, with opkiln installed. Nobody calls enable().

These processes have no mock, so every op runs opkiln's code for the CPU.
"""

import pytest
import torch

from tests.support.processes import free_port
from tests.workflows import installing, problem, references
from tests.workflows.installing import ONE_RANK, SCRIPTS


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return installing.environment(tmp_path_factory.mktemp("environment"))


@pytest.mark.parametrize(
    "launcher",
    [
        # Without a host file that is missing, it would read this machine's own.
        pytest.param(["deepspeed.launcher.runner", "--hostfile=none"], id="deepspeed"),
        pytest.param(["torch.distributed.run", "--nproc_per_node=2"], id="torchrun"),
    ],
)
def test_two_ranks_follow_torch_on_the_mean_of_their_gradients(python, tmp_path, launcher):
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    # The CPU accelerator counts LOCAL_SIZE devices, and DeepSpeed starts a rank on each.
    env = {"LOCAL_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""}
    python("-m", *launcher, *address, SCRIPTS / "two_ranks.py", tmp_path, **env)

    expected = references.trained("AdamW", problem.batches(0), problem.batches(1), clip=1.0)
    functions = {"plain": "fused_adam.multi_tensor_adam", "offloaded": "cpu_adam.adam_update"}
    for rank in range(2):
        results = torch.load(tmp_path / f"{rank}.pt")
        for name, function in functions.items():
            weights, calls = results[name]
            assert function in calls
            problem.assert_close(weights, expected)


def test_zenflow_steps_in_a_process_of_its_own(python, tmp_path):
    python(SCRIPTS / "zenflow.py", tmp_path / "result.pt", **ONE_RANK)
    weights, copies, calls = torch.load(tmp_path / "result.pt")
    assert {"cpu_adam.zenflow_adam_submit", "cpu_adam.zenflow_adam_wait"} <= set(calls)
    problem.assert_identical(copies, weights)
    problem.assert_close(weights, references.trained_with_alternating_moments())
