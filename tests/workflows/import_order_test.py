"""The installed hook patches Accelerate and DeepSpeed, whichever a program imports first."""

import pytest
import torch

from tests.workflows import installing, problem, references
from tests.workflows.installing import ONE_RANK, SCRIPTS


@pytest.mark.parametrize("order", ["accelerate deepspeed", "deepspeed accelerate"])
def test_accelerate_keeps_our_optimizer_whichever_is_imported_first(tmp_path, order):
    python = installing.environment(tmp_path / "environment")
    python(SCRIPTS / "import_order.py", tmp_path / "result.pt", *order.split(), **ONE_RANK)
    weights, is_ours = torch.load(tmp_path / "result.pt")
    assert is_ours
    problem.assert_close(weights, references.trained("Lion"))
