"""Child interpreters, for what a process can only do once."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path


def runfile(pattern):
    """Returns the one file of another Bazel repository that matches, such as `*llvm/bin/clang`."""
    (path,) = Path(os.environ["RUNFILES_DIR"]).glob(pattern)
    return path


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
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The newer releases' plugins cannot load.
        },
    )


def ranks(count, *command):
    """Runs a script as nodes of two ranks, over loopback. Returns their exit statuses."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    # The CPU accelerator counts LOCAL_SIZE devices in a node.
    common = {"WORLD_SIZE": str(count), "LOCAL_SIZE": "2", "DS_ACCELERATOR": "cpu"}
    common |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    children = [
        subprocess.Popen(
            [sys.executable, *command],
            env=os.environ | address | common | {"RANK": str(rank), "LOCAL_RANK": str(rank % 2)},
        )
        for rank in range(count)
    ]
    try:
        return [child.wait(timeout=240) for child in children]
    finally:
        for child in children:
            child.kill()
