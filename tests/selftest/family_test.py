"""The self-test passes and runs every kernel, for whichever of its families are present.

OPKILN_TEST_FAMILIES names the kernel families that those rows must launch in full, with spaces
between them. If it is not set, that is every family in the wheel.
"""

import os

from opkiln import _catalog, _code_objects
from opkiln.diagnosis._system import Gpu
from opkiln.selftest import _rows
from tests.mock_device import code_object

CHIP = os.environ.get("OPKILN_TEST_CHIP", "gfx942")


def kernels_of(families):
    manifest = _code_objects.manifest().families
    images = [_code_objects.read(manifest[family][CHIP]) for family in families]
    return {name for image in images for name in code_object.parse(image).kernels}


def test_every_op_and_every_kernel_is_run(mock_children, command):
    log, rows = mock_children(CHIP), _rows.families()
    log.touch()  # A family that runs on the host launches nothing.
    vendor = _code_objects.manifest().architectures[CHIP].vendor
    status, results, table = command([Gpu(vendor, index=0, chip=CHIP)])
    assert (status, results["passed"]) == (0, True), table
    assert rows
    assert f"{2 * len(rows)} passed, 0 failed." in table

    launched, in_the_wheel = set(log.read_text().split()), _code_objects.manifest().families
    expected = os.environ.get("OPKILN_TEST_FAMILIES", " ".join(in_the_wheel)).split()
    assert sorted(kernels_of(expected) - launched) == []
    assert launched <= kernels_of(in_the_wheel)
    for op in (op for op in _catalog.OPS if op.family in rows):
        devices = {
            row["device"]
            for row in results["rows"]
            if any(check.startswith(op.deepspeed_name) for check in row["errors"])
        }
        assert devices == ({"CPU", f"GPU 0 ({CHIP})"} if op.gpu_families else {"CPU"})
