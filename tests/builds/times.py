"""Times the whole wheel's build: python3 -m tests.builds.times"""

import tempfile
import time
from pathlib import Path

from tests.builds import checkouts
from tests.builds.checkouts import NO_DISK_CACHE, WHOLE, CacheServer, Checkout


def timed(name, checkout, *flags):
    start = time.monotonic()
    checkout.bazel("build", "//:wheel", NO_DISK_CACHE, *flags)
    print(f"| {name} | {time.monotonic() - start:.0f} s |", flush=True)


def main(folder):
    source = checkouts.snapshot(folder / "source")
    with CacheServer(folder / "server") as server:
        with Checkout(source, folder / "first") as first:
            first.bazel("build", "--nobuild", "//:wheel", *WHOLE)  # Downloads are left out.
            first.bazel("clean", "--expunge")
            first.append("user.bazelrc", server.bazelrc)
            timed("Cold, writing to the empty remote cache", first, "--config=remote_write", *WHOLE)
        with Checkout(source, folder / "second") as second:
            second.append("user.bazelrc", server.bazelrc)
            timed("From the remote cache", second, "--config=remote", *WHOLE)
            second.append("kernels/lion/lion.cu", "// Edited.\n")
            timed("After an edit to Lion's kernel", second, "--config=remote", *WHOLE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
