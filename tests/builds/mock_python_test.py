"""//tests/mock_device:python builds only what --gfx and --sm name, and without them takes any."""

import pytest

TARGET = "//tests/mock_device:python"
SCRIPT = """
import torch, opkiln.ops
from opkiln._code_objects import manifest
print(opkiln.ops.softmax(torch.zeros(2), 0).tolist(), *manifest().families["softmax"])
"""


def run_script(plain, tmp_path, flags, device):
    (tmp_path / "script.py").write_text(SCRIPT)
    return plain.bazel("run", TARGET, *flags, "--", *device, tmp_path / "script.py")


@pytest.mark.parametrize(
    ("flags", "built"),
    [
        (["--gfx=gfx1100"], "gfx1100"),
        (["--config=rocm", "--gfx=gfx942"], "gfx942"),
        (["--sm=90"], "sm_90"),
        (["--gfx=gfx1100", "--sm=90"], "sm_90 gfx1100"),
    ],
)
def test_the_flags_narrow_it(plain, tmp_path, flags, built):
    result = run_script(plain, tmp_path, flags, device=[])
    assert result.stdout == f"[0.5, 0.5] {built}\n"
    assert f"mock {built.split()[-1]} ran: softmax" in result.stderr


def test_without_them_any_device_works(plain, tmp_path):
    result = run_script(plain, tmp_path, flags=[], device=["--device=gfx1152"])
    assert "mock gfx1152 ran: softmax" in result.stderr


@pytest.mark.parametrize(("flag", "other"), [("--gfx=gfx1100", "cuda"), ("--sm=90", "rocm")])
def test_the_other_vendors_compiler_is_not_needed(plain, flag, other):
    targets = plain.bazel("cquery", f"kind(code_objects, deps({TARGET}))", flag).stdout
    assert "softmax" in targets
    assert f".{other} " not in targets
