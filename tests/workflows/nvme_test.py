"""ZeRO-3 on NVMe with two ranks, with opkiln installed and no compiler on the PATH."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import processes, releases
from tests.workflows import installing
from tests.workflows.scripts import nvme


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return installing.environment(tmp_path_factory.mktemp("environment"))


@pytest.fixture(scope="module", params=releases.DEEPSPEED)
def run(request, python, tmp_path_factory):
    """Gives the release, its folder, and each rank's results."""
    version, folder = request.param, tmp_path_factory.mktemp("run")
    release = releases.site_packages(version)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(processes.free_port())}
    env |= {"WORLD_SIZE": "2", "LOCAL_SIZE": "2", "OMP_NUM_THREADS": "1", "PATH": str(folder)}
    env["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # For 0.14.5's checkpoints.

    def rank(number):
        # Rank 0 does its I/O on threads, and rank 1 through io_uring.
        ranks = {"RANK": number, "LOCAL_RANK": number, "OPKILN_IO_URING": number}
        python(installing.SCRIPTS / "nvme.py", folder, in_front=release, **env, **ranks)
        return torch.load(folder / f"{number}.pt")

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(rank, "01"))
    assert [(each["version"], each["has_libaio"]) for each in ranks] == [(version, False)] * 2
    return version, folder, ranks


def test_it_trains_and_resumes_as_in_memory_and_reads_from_the_drive(run):
    version, _, ranks = run
    names = ["nvme", "pipelined", *["resumed"] * (version == "0.20.3")]
    for results, name in itertools.product(ranks, names):
        actual, expected = results[name], results["memory"]
        steps = len(actual["losses"])
        assert actual["losses"] == expected["losses"][-steps:]
        assert expected["losses"][-1] < expected["losses"][0]
        torch.testing.assert_close(actual["weights"], expected["weights"], rtol=0, atol=0)
        shard_bytes = nvme.LAYERS * nvme.WIDTH**2 * 4 // 2
        assert actual["read"] > 3 * shard_bytes * (steps - 1)  # Weights and both moments.


def test_the_ranks_sum_through_shared_memory(run):
    assert [results["sum"] for results in run[2]] == [(3, True)] * 2


def test_ds_report_shows_the_ops_as_installed(run):
    version, _, (results, _) = run
    installed = re.findall(r"^(\w+) \.* \[YES\] \.* \[OKAY\]", results["report"], re.MULTILINE)
    assert {"async_io", "deepspeed_shm_comm"} <= set(installed)
    assert ("pin_memory" in installed) == (version == "0.20.3")
    assert "libaio" not in results["report"]


def test_torch_opens_what_the_fast_checkpoint_writer_wrote(run):
    version, folder, _ = run
    saved = [torch.load(path) for path in folder.glob("fast*.pt")]
    has_writer = version != "0.14.5"
    expected = [nvme.Model().state_dict()] * 2 if has_writer else []
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)
