# ruff: noqa: ANN001, ANN002, ANN003, ANN201, ANN202
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from opkiln.cli._main import main
from opkiln.diagnosis import _facts


@pytest.fixture
def mock_children(tmp_path, monkeypatch):
    """Gives the self-test's processes a mock GPU. The function returns the log of launches."""

    def set_up(architecture, fault=""):
        shutil.copy(Path(__file__).with_name("mock_child.py"), tmp_path / "sitecustomize.py")
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ['PYTHONPATH']}")
        monkeypatch.setenv("OPKILN_MOCK_SELFTEST", f"{architecture}|{fault}|{tmp_path / 'log'}")
        return tmp_path / "log"

    return set_up


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `opkiln selftest --json` with the given GPUs, and returns status, JSON and table."""
    gather = _facts.gather

    def run(gpus):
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

    return run
