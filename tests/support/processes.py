"""Child interpreters, for what a process can only do once."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
STARTUP = ROOT / "tests" / "startup"


def runfile(pattern):
    """Returns the one file of another Bazel repository that matches, such as `*llvm/bin/clang`."""
    (path,) = Path(os.environ["RUNFILES_DIR"]).glob(pattern)
    return path


def path_without_opkiln():
    """Returns a PYTHONPATH with the tests and their packages, for an opkiln that is installed."""
    return f"{ROOT}:{STARTUP}:{runfile('*pypi/site-packages')}"


def address_sanitizer():
    # The sanitizer intercepts C++ exceptions, and needs to find the real ones when it starts.
    libraries = ["libclang_rt.asan-x86_64.so", "libstdc++.so.6"]
    return {
        "LD_PRELOAD": ":".join(str(runfile(f"*llvm/lib/{name}")) for name in libraries),
        "ASAN_OPTIONS": "detect_leaks=0:symbolize=0",
    }


def python(code, *, env=None, check=True, interpreter=sys.executable):
    child = subprocess.run(
        [interpreter, "-c", textwrap.dedent(code)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        check=False,
    )
    assert not check or child.returncode == 0, child.stdout + child.stderr
    return child


def pytest_on_releases(releases, scratch, *arguments):
    """Runs tests on a mock GPU, with those versions of packages in front of the usual ones."""
    folders = [
        str(runfile(f"*{name}_{version.replace('.', '_')}/site-packages"))
        for name, version in releases.items()
    ]
    python(
        f"""
        import sys, pytest
        status = pytest.main({[*arguments, "--device=gfx942", f"--basetemp={scratch}"]})
        assert {{name: sys.modules[name].__version__ for name in {[*releases]}}} == {releases}
        sys.exit(status)
        """,
        env={
            "PYTHONPATH": ":".join([*folders, os.environ["PYTHONPATH"]]),
            "DS_ACCELERATOR": "cpu",
        },
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
