"""The self-test's checks pass as machine code, and execute every kernel of the wheel.

OPKILN_TEST_FAMILIES names the kernel families that the rows which are present must launch in full,
with spaces between them. If it is not set, that is every family that is present.
"""

import os

import pytest

from opkiln import _code_objects
from opkiln.selftest import _rows
from tests.mock_device import code_object, selftest
from tests.mock_device.session import mock_gpus

FAMILIES = _code_objects.manifest().families
COVERED = os.environ.get("OPKILN_TEST_FAMILIES", " ".join(FAMILIES)).split()
AMD = [name for name in FAMILIES[COVERED[0]] if name.startswith("gfx")]
ROWS = [row for row in _rows.families() if row != "transfers"]  # That one runs on the host.


def kernels_of(families, architecture):
    images = [_code_objects.read(FAMILIES[family][architecture]) for family in families]
    return {name for image in images for name in code_object.parse(image).kernels}


@pytest.mark.parametrize("architecture", AMD)
def test_every_kernel_is_executed_and_right(architecture):
    with mock_gpus(architecture, machine_code=True) as machine:
        errors = {name: error for row in ROWS for name, error in selftest.errors_of(row).items()}
    assert {name: error for name, error in errors.items() if error is None or error > 1} == {}

    launched = {launch.kernel for launch in machine.launches}
    assert sorted(kernels_of(COVERED, architecture) - launched) == []
    assert launched <= kernels_of(FAMILIES, architecture)
    assert {launch.architecture for launch in machine.launches} == {architecture}
