"""Which of the wheel's architectures a GPU gets."""

import pytest

from opkiln import _code_objects
from tests.mock_device.session import mock_gpus
from tests.runtime.launching import launch, loaded
from tests.support.wheels import narrow_to


@pytest.mark.parametrize("architecture", _code_objects.manifest().architectures)
def test_its_own_if_the_wheel_has_it(architecture):
    with mock_gpus(architecture) as machine:
        launch()
    assert loaded(machine) == {(0, architecture)}


@pytest.mark.parametrize(
    ("gpu", "wheel", "chosen"),
    [
        ("gfx90a:sramecc+:xnack-", ["gfx908", "gfx90a"], "gfx90a"),
        ("gfx1103", ["gfx1100", "gfx1103"], "gfx1103"),
        ("gfx1100", ["gfx1100", "gfx1103"], "gfx1100"),  # Also a gfx1103 that poses as one.
        ("sm_87", ["sm_80", "sm_86", "sm_89"], "sm_86"),
        ("sm_89", ["sm_80", "sm_90"], "sm_80"),
        ("sm_121", ["sm_100", "sm_120"], "sm_120"),
    ],
)
def test_the_nearest_code_that_runs(monkeypatch, gpu, wheel, chosen):
    narrow_to(monkeypatch, *wheel)
    with mock_gpus(gpu) as machine:
        launch()
    assert loaded(machine) == {(0, chosen)}


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ("gfx1103", "build //:wheel --config=rocm --gfx=gfx1103`"),
        ("gfx803", "for gfx803, and cannot be built"),
        ("sm_87", "build //:wheel --config=cuda --sm=86`"),
        ("sm_61", "for sm_61, and cannot be built"),
    ],
)
def test_with_no_code_that_runs_the_error_says_what_to_build(monkeypatch, gpu, message):
    narrow_to(monkeypatch, "gfx1100", "sm_89")
    with mock_gpus(gpu) as machine, pytest.raises(RuntimeError, match=message):
        launch()
    assert machine.launches == []
