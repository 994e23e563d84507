"""Each injected fault is made good or reported, with no race and no stray access."""

import subprocess
from pathlib import Path

import pytest

MADE_GOOD = ["none", "short", "interrupted", "busy", "unmappable"]
REPORTED = ["io_error", "full", "too_large", "no_progress"]


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
@pytest.mark.parametrize("fault", MADE_GOOD + REPORTED)
def test_the_engine(tmp_path, engine, sanitizer, fault):
    program = Path(__file__).with_name(f"stress.{sanitizer}")
    done = subprocess.run(
        [program, tmp_path, engine, fault], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert (int(done.stdout) > 0) == (fault != "none")
