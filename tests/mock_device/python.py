"""Runs a script with CPU tensors standing for the memory of a mock GPU."""

import argparse
import collections
import os
import runpy
import site
import sys
from pathlib import Path

import opkiln
from opkiln._code_objects import manifest, runnable_on


def main() -> None:
    parser = argparse.ArgumentParser(prog="//tests/mock_device:python", description=__doc__)
    built = list(next(iter(manifest().families.values())))  # --gfx and --sm narrow these.
    default = "gfx1100" if "gfx1100" in built else built[0]
    parser.add_argument("--device", default=default, help="architectures, with commas between")
    parser.add_argument("--seed", type=int, default=0, help="for the order of blocks and waves")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    table, gpus = manifest().architectures, options.device.lower().split(",")
    if unknown := [gpu for gpu in gpus if gpu not in table]:
        parser.error(f"no architecture {unknown[0]!r}. Valid names: {', '.join(table)}.")
    if len({table[gpu].vendor for gpu in gpus}) > 1:
        parser.error("torch drives one vendor's GPUs, so --device cannot mix them.")
    if not any(set(runnable_on(gpu)) & set(built) for gpu in gpus):
        flag = f"--{table[gpus[0]].flag}={gpus[0].removeprefix('sm_')}"
        parser.error(f"this was built without {gpus[0]}. Add {flag} before the `--`.")
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    if not options.script.is_file():
        parser.error(f"no such file: {options.script}")

    os.environ["DS_ACCELERATOR"] = "cpu"
    site.addsitedir(str(Path(opkiln.__file__).parents[1]))  # Runs opkiln.pth, as an install would.
    from tests.mock_device.session import mock_gpus

    sys.argv = [str(options.script), *options.arguments]
    sys.path.insert(0, str(options.script.resolve().parent))
    with mock_gpus(*gpus, seed=options.seed) as machine:
        runpy.run_path(str(options.script), run_name="__main__")
    counts = collections.Counter(launch.kernel for launch in machine.launches)
    summary = ", ".join(f"{kernel} x {count}" for kernel, count in counts.items())
    print(f"mock {options.device} ran: {summary or 'nothing'}", file=sys.stderr)


if __name__ == "__main__":
    main()
