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


INJECTION = [
    f"tests/workflows/{name}_test.py"
    for name in (
        "injection",
        "injection_refusals",
        "injection_steps",
        "injection_weights",
        "hybrid_engine",
    )
]


@pytest.mark.parametrize("version", ["0.14.5", "0.17.5"])
def test_the_release_trains(version, tmp_path):
    processes.pytest_on_releases({"deepspeed": version}, tmp_path, *CASES)


@pytest.mark.parametrize(
    "releases",
    [
        {"transformers": "4.52.4"},
        {"transformers": "4.52.4", "deepspeed": "0.17.5"},
        {"deepspeed": "0.17.5"},
        {"transformers": "4.52.4", "deepspeed": "0.14.5"},
    ],
    ids=str,
)
def test_kernel_injection(releases, tmp_path):
    # Only DeepSpeed 0.20.3 has rollouts.
    choice = ["-k", "not rollout"] if "deepspeed" in releases else []
    processes.pytest_on_releases(releases, tmp_path, *INJECTION, *choice)
