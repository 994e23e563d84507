"""A clone on as different a machine as one machine can pose as."""

import re
import shutil
from pathlib import Path

from tests.builds.checkouts import Checkout, run
from toolchains.packages import cache

_COMPILERS = "ar as c++ cc cicc clang clang++ cpp g++ gcc hipcc ld ld.lld lld nvcc ptxas strip"
_GLIBC = "libc.so.6 libdl.so.2 libm.so.6 libpthread.so.0 librt.so.1 libutil.so.1"


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def _decoys(folder):
    """Returns variables that lead to compilers, headers and modules that all fail."""
    for name in _COMPILERS.split():
        _write(folder / "bin" / name, "#!/bin/sh\necho 'a decoy ran' >&2; exit 1\n")
    for name in ("stdint.h", "cuda_runtime.h", "hip/hip_runtime.h"):
        _write(folder / "include" / name, "#error a decoy\n")
    for name in ("json", "zipfile", "rattler"):
        _write(folder / "python" / f"{name}.py", "raise SystemExit('a decoy was imported')\n")
    return {
        "CC": folder / "bin/gcc",
        "CXX": folder / "bin/g++",
        "CPATH": folder / "include",
        "NVCC_PREPEND_FLAGS": "--use_fast_math",
        "PYTHONPATH": folder / "python",
        **dict.fromkeys(["CUDA_HOME", "CUDA_PATH", "HIP_PATH", "ROCM_PATH"], folder),
    }


def _loader_and_libc():
    """Returns glibc's files and the shell, through which nvcc and our Python launcher start."""
    libraries = re.findall(r"(/\S+) \(0x", run("ldd", "/bin/sh").stdout)
    (folder,) = {Path(each).parent for each in libraries if each.endswith("/libc.so.6")}
    return {"/bin/sh", *libraries, *(str(folder / name) for name in _GLIBC.split())}


class HostileCheckout(Checkout):
    """`sandbox` has the flags with which an action sees no file of the host's but glibc's."""

    def __init__(self, source, folder, later_clock):
        super().__init__(source, folder, name="deeper/another name", umask=0o077)
        # The toolchains are unpacked anew, somewhere else. Only the downloads are shared.
        (folder / "cache").mkdir()
        (folder / "cache/archives").symlink_to(cache.root() / "archives")
        self.env["OPKILN_CACHE_DIR"] = str(folder / "cache")
        self.env |= {name: str(value) for name, value in _decoys(folder / "decoys").items()}
        self.env |= {
            "LC_ALL": "POSIX" if "UTF" in self.env.get("LANG", "").upper() else "C.UTF-8",
            "PATH": f"{folder / 'decoys/bin'}:{self.env['PATH']}",
            "TZ": "<+14>-14",
        }

        mounts = {path: Path(path).resolve() for path in _loader_and_libc()}
        mounts["/proc"] = Path("/proc")  # There the loader learns where a program is.
        mounts["/etc"] = _write(folder / "etc/ld.so.preload", "/etc/later_clock.so\n").parent
        shutil.copy(later_clock, mounts["/etc"])
        self.sandbox = [
            "--spawn_strategy=linux-sandbox",
            "--experimental_use_hermetic_linux_sandbox",
            *(f"--sandbox_add_mount_pair={real}:{seen}" for seen, real in mounts.items()),
        ]

    def move_home(self):
        """Comes after fetching, as a user's mirrors are named there."""
        self.bazel("shutdown")
        self.env["HOME"] = str(self.folder / "decoys")
