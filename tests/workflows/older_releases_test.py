"""The front ends and ZeRO again, on each older release of DeepSpeed in a process of its own."""

import os

import pytest

from tests.support import processes

CASES = [
    "tests/workflows/attention_test.py",
    "tests/workflows/sparse_attention_test.py",
    "tests/workflows/front_ends_test.py",
    "tests/workflows/small_ops_test.py",
    "tests/workflows/zero_test.py::test_on_the_gpu",
    "tests/workflows/zero_test.py::test_offloaded",
    "tests/workflows/own_optimizers_test.py::test_offloaded",
    "tests/workflows/own_optimizers_test.py::test_a_norm_that_zero_would_split_is_refused",
]


@pytest.mark.parametrize("version", ["0.14.5", "0.17.5"])
def test_the_release_trains(version, tmp_path):
    release = processes.runfile(f"*deepspeed_{version.replace('.', '_')}/site-packages")
    arguments = [*CASES, "--device=gfx942", f"--basetemp={tmp_path}"]
    child = processes.python(
        f"""
        import sys, pytest
        status = pytest.main({arguments})
        print("release", sys.modules["deepspeed"].__version__)
        sys.exit(status)
        """,
        env={"PYTHONPATH": f"{release}:{os.environ['PYTHONPATH']}", "DS_ACCELERATOR": "cpu"},
    )
    assert f"release {version}\n" in child.stdout
