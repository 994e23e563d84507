"""The self-test runs every kernel, and fails on a GPU that gets one wrong."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from opkiln import _catalog, _code_objects
from opkiln.cli._main import main
from opkiln.diagnosis import _facts
from opkiln.diagnosis._system import Gpu
from opkiln.selftest import _rows
from tests.mock_device import code_object


@pytest.fixture
def mock_children(tmp_path, monkeypatch):
    """Returns the file in which they list their launches."""

    def set_up(architecture, fault=""):
        shutil.copy(Path(__file__).with_name("mock_child.py"), tmp_path / "sitecustomize.py")
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ['PYTHONPATH']}")
        monkeypatch.setenv("OPKILN_MOCK_SELFTEST", f"{architecture}|{fault}|{tmp_path / 'log'}")
        return tmp_path / "log"

    return set_up


def only(monkeypatch, *families):
    monkeypatch.setattr(_catalog, "OPS", [op for op in _catalog.OPS if op.family in families])
    monkeypatch.setattr(_catalog, "OWN_OPS", [])


def command(monkeypatch, capsys, gpus):
    gather = _facts.gather

    def with_gpus(*args, **kwargs):
        facts = gather(*args, **kwargs)
        facts.gpus = gpus
        return facts

    monkeypatch.setattr(_facts, "gather", with_gpus)
    monkeypatch.setattr(sys, "argv", ["opkiln", "selftest", "--json"])
    with pytest.raises(SystemExit) as ending:
        main()
    output = capsys.readouterr()
    return ending.value.code, json.loads(output.out), output.err


def test_every_op_and_every_kernel_in_the_wheel_is_run(mock_children, monkeypatch, capsys):
    log = mock_children("gfx942")
    status, results, table = command(monkeypatch, capsys, [Gpu("rocm", index=0, chip="gfx942")])
    assert (status, results["passed"]) == (0, True), table
    assert "24 passed, 0 failed." in table

    images = [
        _code_objects.read(each["gfx942"]) for each in _code_objects.manifest().families.values()
    ]
    assert set(log.read_text().split()) == {
        name for image in images for name in code_object.parse(image).kernels
    }
    for op in _catalog.OPS:
        devices = {
            row["device"]
            for row in results["rows"]
            if any(check.startswith(op.deepspeed_name) for check in row["errors"])
        }
        assert devices == ({"CPU", "GPU 0 (gfx942)"} if op.gpu_families else {"CPU"})


@pytest.mark.parametrize(
    ("fault", "saying"),
    [
        (
            "short:lion_float16",
            "2 of 21 checks are wrong: lion float16 with float16 state, parameter",
        ),
        ("nan:lion_bfloat16_state_float32", "1 of 21 checks are wrong: lion bfloat16 with float32"),
        ("crash:lion_float32", "was killed by signal 6"),
        ("hang:lion_float32", "gave no answer in 25 s"),
    ],
)
def test_a_fault_costs_one_row(mock_children, monkeypatch, fault, saying):
    mock_children("gfx1100", fault)
    only(monkeypatch, "lion", "adagrad")
    lion, adagrad = _rows.run({"GPU": "cuda:0"}, seconds=25 if "hang" in fault else 60)
    assert lion.failure.startswith(saying)
    assert adagrad.failure is None
    json.dumps(lion.errors, allow_nan=False)


def test_the_command_fails_with_a_faulty_gpu(mock_children, monkeypatch, capsys):
    mock_children("sm_90", "short:grad_squares_float32")
    only(monkeypatch, "adagrad")
    status, results, table = command(monkeypatch, capsys, [Gpu("cuda", index=0, chip="sm_90")])
    assert (status, results["passed"]) == (1, False)
    assert [row["failure"] is None for row in results["rows"]] == [True, False]
    assert "FAILED" in table


def test_a_card_that_was_not_reached_is_no_pass(monkeypatch, capsys):
    only(monkeypatch, "lion")
    status, _, table = command(monkeypatch, capsys, [Gpu("rocm", chip="gfx1100", has_driver=True)])
    assert status == 1
    assert "1 passed, 0 failed. No GPU was tested. torch" in table
