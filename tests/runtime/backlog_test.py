"""A backlog and the teams that run it have no race and no stray access."""

import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_many_callers(sanitizer):
    program = Path(__file__).with_name(f"backlog_stress.{sanitizer}")
    done = subprocess.run([program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
