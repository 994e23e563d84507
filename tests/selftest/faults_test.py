"""The self-test fails on a GPU that gets a kernel wrong, and on one that it cannot reach."""

import json
import subprocess
import time

import pytest

from opkiln.diagnosis._system import Gpu
from opkiln.selftest import _rows

SECONDS = 60


def only(monkeypatch, *families):
    assert set(families) <= set(_rows.families())
    monkeypatch.setattr(_rows, "families", lambda: list(families))


def skip_the_wait(monkeypatch, log):
    """Ends the wait for Lion once it has hung, and returns a list that gets the wait's limit."""
    wait, limits = subprocess.Popen.wait, []
    log.touch()

    def wait_for_the_hang(child, timeout=None):
        if "lion" not in child.args or limits:
            return wait(child, timeout)
        limits.append(timeout)
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline and "lion_float32\n" not in log.read_text():
            time.sleep(0.05)
        return wait(child, 1)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_for_the_hang)
    return limits


@pytest.mark.parametrize(
    ("fault", "saying"),
    [
        (
            "short:lion_float16",
            "2 of 21 checks are wrong: lion float16 with float16 state, parameter",
        ),
        ("nan:lion_bfloat16_state_float32", "1 of 21 checks are wrong: lion bfloat16 with float32"),
        ("crash:lion_float32", "was killed by signal 6"),
    ],
    ids=["short", "nan", "crash"],
)
def test_a_fault_costs_one_row(mock_children, monkeypatch, fault, saying):
    mock_children("gfx1100", fault)
    only(monkeypatch, "lion", "adagrad")
    lion, adagrad = _rows.run({"GPU": "cuda:0"}, seconds=SECONDS)
    assert lion.failure.startswith(saying)
    assert adagrad.failure is None
    json.dumps(lion.errors, allow_nan=False)


def test_a_hang_costs_one_row(mock_children, monkeypatch):
    log = mock_children("gfx1100", "hang:lion_float32")
    limits = skip_the_wait(monkeypatch, log)
    only(monkeypatch, "lion", "adagrad")
    lion, adagrad = _rows.run({"GPU": "cuda:0"}, seconds=SECONDS)
    assert (lion.failure, adagrad.failure) == ("gave no answer in 60 s", None)
    assert limits == [SECONDS]
    assert "lion_float32" in log.read_text().splitlines()


def test_the_command_fails_with_a_faulty_gpu(mock_children, monkeypatch, command):
    mock_children("sm_90", "short:grad_squares_float32")
    only(monkeypatch, "adagrad")
    status, results, table = command([Gpu("cuda", index=0, chip="sm_90")])
    assert (status, results["passed"]) == (1, False)
    assert [row["failure"] is None for row in results["rows"]] == [True, False]
    assert "FAILED" in table


def test_a_card_that_was_not_reached_is_no_pass(monkeypatch, command):
    only(monkeypatch, "lion")
    status, _, table = command([Gpu("rocm", chip="gfx1100", has_driver=True)])
    assert status == 1
    assert "1 passed, 0 failed. No GPU was tested. torch" in table
