from pathlib import Path

import pytest

from tests.diagnosis.computer import Computer


@pytest.fixture
def computer(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Computer:
    """It starts with a ROCm build of torch, DeepSpeed, and no card."""
    return Computer(tmp_path, monkeypatch)
