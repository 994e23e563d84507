"""Which runtime library opkiln calls. A process keeps what it maps, so each test has its own."""

import shutil
from pathlib import Path

from tests.mock_device.runtimes import Hip
from tests.support import processes

IMPORTS = """
    import ctypes
    from opkiln import _devices
    from tests.mock_device.session import mock_gpus
    from tests.runtime.launching import launch
"""
OLD_HIP = Hip.library.with_name("libamdhip64.so.5")


def test_the_real_hip_runtime_has_every_symbol_and_no_device():
    library = processes.runfile("*hip_runtime/lib/libamdhip64.so.6").resolve()
    child = processes.python(
        f"""
        import ctypes
        from opkiln import _native
        runtime = ctypes.CDLL({str(library)!r})
        driver = _native.Driver.hip()
        print(driver.library_path)
        print(driver.device_count(), runtime.hipGetDeviceCount(ctypes.byref(ctypes.c_int())))
        try:
            driver.load(0, b"")
        except _native.DriverError as error:
            print(error)
        """,
        env={"ROCR_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"},
    )
    assert child.stdout.splitlines() == [
        str(library),
        "0 100",
        "hipGetDevice: hipErrorNoDevice (error 100)",
    ]


def test_a_runtime_that_is_only_on_the_search_path_is_not_loaded():
    child = processes.python(
        """
        from opkiln import _native
        for opener in (_native.Driver.hip, _native.Driver.cuda):
            try:
                opener()
            except _native.DriverError as error:
                print(error)
        """,
        env={"LD_LIBRARY_PATH": str(Hip.library.parent)},
    )
    assert [line.split(";")[0] for line in child.stdout.splitlines()] == [
        "libamdhip64: not loaded",
        "libcuda: not loaded",
    ]


def test_a_second_runtime_on_the_search_path_is_never_mapped(tmp_path):
    shutil.copy(OLD_HIP, tmp_path / "libamdhip64.so")
    child = processes.python(
        f"""{IMPORTS}
    with mock_gpus("gfx1100"):
        launch()
        print(_devices.driver("rocm").library_path)
    print({str(tmp_path)!r} in open("/proc/self/maps").read())
        """,
        env={"LD_LIBRARY_PATH": str(tmp_path)},
    )
    assert child.stdout.split() == [str(Hip.library), "False"]


def test_of_two_mapped_runtimes_torchs_is_used():
    child = processes.python(f"""{IMPORTS}
    ctypes.CDLL({str(OLD_HIP)!r})
    with mock_gpus("gfx1100"):
        ctypes.CDLL({str(Path(__file__).with_name("libc10_hip.so"))!r})
        launch()
        print(_devices.driver("rocm").library_path)
    """)
    assert child.stdout.split() == [str(Hip.library)]


def test_rocm_5_has_the_architecture_at_another_offset():
    child = processes.python(f"""{IMPORTS}
    with mock_gpus("gfx906:sramecc+:xnack-", library={str(OLD_HIP)!r}) as machine:
        launch()
        print(machine.launches[0].architecture, "hipGetDeviceProperties" in machine.calls)
    """)
    assert child.stdout.split() == ["gfx906", "True"]


def test_the_runtimes_word_is_all_that_is_needed():
    """As under WSL2 or in a slim container, and under an override that the runtime ignores."""
    child = processes.python(
        f"""{IMPORTS}
    import sys
    looked_at = []
    sys.addaudithook(lambda event, args: looked_at.append(f"{{event}} {{args[:1]}}"))
    with mock_gpus("gfx1201") as machine:
        launch()
        print(machine.launches[0].architecture)
    print([each for each in looked_at[:] if "kfd" in each or each.startswith("subprocess")])
        """,
        env={"PATH": "", "HSA_OVERRIDE_GFX_VERSION": "11.0.0"},
    )
    assert child.stdout.split() == ["gfx1201", "[]"]
