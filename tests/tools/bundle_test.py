"""Plain pytest runs the bundle, with no Bazel and with pytest-xdist too."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    with tarfile.open(Path(__file__).parents[1] / "small_bundle.tar.gz") as bundle:
        bundle.extractall(folder, filter="data")
    return folder / "opkiln-tests"


def test_the_device_tests_of_every_folder_are_in_it(root):
    tests = {str(path.relative_to(root / "tests")) for path in root.rglob("*_test.py")}
    assert {"kernels/tile_test.py", "ops/norm/norm_test.py", "workflows/zero_test.py"} <= tests
    assert "runtime/loader_test.py" not in tests  # It sets up mock GPUs of its own.
    assert (root / "tests/kernels/sm_90/probe.cubin").is_file()


def test_two_workers_agree_on_every_id_and_fail_without_a_gpu(root, tmp_path):
    (wheel,) = root.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site-packages")
    packages = [path for path in sys.path if path.endswith("site-packages")]
    # All files are imported. Some others hold tests of the CPU, which rightly pass.
    chosen = "portable_test or training_test or zero_test or examples_test"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=line", "--numprocesses=2", "-k", chosen],
        cwd=root,
        env={
            "PYTHONPATH": ":".join([str(tmp_path / "site-packages"), *packages]),
            "HOME": str(tmp_path),
            "PATH": "",
        },
        capture_output=True,
        text=True,
        check=False,
    )
    summary = result.stdout.splitlines()[-1]
    assert result.returncode == 1, result.stdout
    assert "sees no GPU" in result.stdout
    assert "Different tests were collected" not in result.stdout
    assert "ERROR collecting" not in result.stdout
    assert "passed" not in summary
    assert "skipped" not in summary
