"""The ranks' protocol has no race and no stray access."""

import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
@pytest.mark.parametrize("ranks", ["2", "5"])
def test_the_protocol(sanitizer, ranks):
    program = Path(__file__).with_name(f"stress.{sanitizer}")
    done = subprocess.run([program, ranks], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
