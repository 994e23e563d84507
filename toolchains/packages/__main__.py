"""What the repository rules run: fills a repository's directory."""

import argparse
import sys
from pathlib import Path

from . import cache, conda, pypi, qemu


def _renew_bytecode(prefix: Path) -> None:
    """Some of the package's bytecode is stale, and a sandboxed process could not replace it."""
    (library,) = prefix.glob("lib/python3.??")
    command = ["-I", "-m", "compileall", "-q", "-x", "/(tests?|lib2to3)/", str(library)]
    cache.run([prefix / "bin" / "python3", *command])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", type=Path)
    kinds = parser.add_subparsers(dest="kind", required=True)
    kinds.add_parser("conda").add_argument("lock", type=Path)
    kinds.add_parser("python").add_argument("lock", type=Path)
    kinds.add_parser("pypi").add_argument("torch", help="the value of OPKILN_TEST_TORCH")
    kinds.add_parser("kernel_test_packages")
    kinds.add_parser("older_release").add_argument("pins", nargs="+")
    kinds.add_parser("recipe_packages")
    kinds.add_parser("triton").add_argument("pin")
    kinds.add_parser("qemu")
    arguments = parser.parse_args()
    site_packages = arguments.destination / "site-packages"
    try:
        if arguments.kind == "conda":
            conda.unpack(arguments.lock, arguments.destination)
        elif arguments.kind == "python":
            conda.unpack(arguments.lock, arguments.destination)
            _renew_bytecode(arguments.destination)
        elif arguments.kind == "pypi":
            environment = pypi.development_environment(arguments.torch)
            site_packages.symlink_to(pypi.site_packages(environment))
            (arguments.destination / "version").write_text(environment.name)
        elif arguments.kind == "kernel_test_packages":
            site_packages.symlink_to(pypi.kernel_test_packages())
        elif arguments.kind == "older_release":
            site_packages.symlink_to(pypi.layer("older-release", arguments.pins))
        elif arguments.kind == "recipe_packages":
            site_packages.symlink_to(packages := pypi.recipe_packages())
            (arguments.destination / "version").write_text(packages.name)
        elif arguments.kind == "triton":
            site_packages.symlink_to(pypi.layer("triton", [arguments.pin]))
            (arguments.destination / "version").write_text(arguments.pin)
        else:
            (arguments.destination / qemu.NAME).symlink_to(qemu.emulator())
    except cache.FetchError as error:
        sys.exit(str(error))


main()
