"""The workflows again on older releases, each in a process of its own."""

import pytest

from tests.support import processes

CASES = [
    "tests/workflows/attention_test.py",
    "tests/workflows/sparse_attention_test.py",
    "tests/workflows/front_ends_test.py",
    "tests/workflows/small_ops_test.py",
    "tests/workflows/training_layer_test.py",
    "tests/workflows/zero_test.py::test_on_the_gpu",
    "tests/workflows/zero_test.py::test_offloaded",
    "tests/workflows/own_optimizers_test.py::test_offloaded",
    "tests/workflows/own_optimizers_test.py::test_a_norm_that_zero_would_split_is_refused",
]


INJECTION = "tests/workflows/injection_test.py"


@pytest.mark.parametrize("version", ["0.14.5", "0.17.5"])
def test_the_release_trains(version, tmp_path):
    processes.pytest_on_releases({"deepspeed": version}, tmp_path, *CASES)


@pytest.mark.parametrize(
    ("releases", "left_out"),
    [
        ({"transformers": "4.52.4"}, None),
        ({"transformers": "4.52.4", "deepspeed": "0.17.5"}, None),
        # These raise as they read Llama's config, before any layer is made.
        ({"deepspeed": "0.17.5"}, "llama or take_turns"),
        ({"transformers": "4.52.4", "deepspeed": "0.14.5"}, "llama or take_turns"),
    ],
    ids=str,
)
def test_kernel_injection(releases, left_out, tmp_path):
    choice = ["-k", f"not ({left_out})"] if left_out else []
    processes.pytest_on_releases(releases, tmp_path, INJECTION, *choice)
