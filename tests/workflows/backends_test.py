"""On the CPU accelerator, ZeRO trains to the same bits over `ccl` as over gloo."""

import os

import pytest
import torch

from tests.support import processes, releases
from tests.workflows import problem, references

BACKENDS = "gloo", "ccl by name", "beside oneCCL"


@pytest.mark.parametrize("version", releases.DEEPSPEED)
def test_each_release(version, tmp_path):
    child = processes.python(
        f"""
        import runpy, sys
        sys.argv[1:] = {[str(tmp_path), *BACKENDS]}
        runpy.run_module("tests.workflows.scripts.backends", run_name="__main__")
        """,
        env={
            "PYTHONPATH": f"{releases.site_packages(version)}:{os.environ['PYTHONPATH']}",
            "DS_ACCELERATOR": "cpu",
        },
    )
    assert child.stderr.count("torch has no ccl backend, so gloo stands in") == 2 * 2

    expected = references.trained("AdamW", problem.batches(0), problem.batches(1))
    _, _, on_gloo = torch.load(tmp_path / "gloo", weights_only=True)
    for backend in BACKENDS:
        imported, calls, weights = torch.load(tmp_path / backend, weights_only=True)
        assert imported == version
        problem.assert_close(weights, dict.fromkeys(weights, expected))
        problem.assert_identical(weights, on_gloo)
        # A slip in 0.14.5 keeps it from ever loading the op.
        loads_the_op = backend == "beside oneCCL" and version != "0.14.5"
        assert any(call.startswith("deepspeed_ccl_comm.") for call in calls) == loads_the_op
        assert ("deepspeed_ccl_comm.all_reduce" in calls) == loads_the_op
