"""Runs the tests of the build itself, and keeps a pass as Bazel would: until an input changes.

They pack opkiln's Python and the manual whatever those say, so only their names are inputs.
"""

import hashlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from toolchains.packages import cache  # noqa: E402

ONLY_PACKED = re.compile(
    r"python/opkiln/.*|README\.md|docs/(?!kernels\.md).*|tests/(?!builds/|mock_device/).*_test\.py"
)


def inputs() -> str:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    digest = hashlib.sha256(sys.version.encode())
    for name in sorted(cache.run(listing, cwd=ROOT).split("\0")):
        is_read = (ROOT / name).is_file() and not ONLY_PACKED.fullmatch(name)
        digest.update(repr((name, is_read and (ROOT / name).read_bytes())).encode())
    return digest.hexdigest()


def run_tests(folder: Path) -> None:
    command = [ROOT / "tools/test_builds", "-k", "not whole_wheel_test"]
    status = subprocess.run([*command, f"--junitxml={folder}/test.xml"], check=False).returncode
    if status != 0:
        sys.exit(status)


def main() -> None:
    report = Path(sys.argv[1])
    report.unlink(missing_ok=True)
    passed = cache.directory("passed-builds", inputs(), run_tests)
    print(f"These inputs have passed. To run the tests again, delete {passed}")
    report.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(passed / "test.xml", report)


if __name__ == "__main__":
    main()
