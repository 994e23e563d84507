"""What every py_test runs: pytest, under this interpreter or, for a real GPU, under the user's."""

import argparse
import json
import os
import shutil
import sys

from tests.support import processes


def _users_interpreter() -> tuple[str, dict[str, str]]:
    """Returns --device_python, and the environment of the shell that ran tools/bazel."""
    if "OPKILN_CALLER" not in os.environ:
        sys.exit("Run the tests on a GPU with `tools/bazel test --config=device`.")
    env = json.loads(os.environ["OPKILN_CALLER"])
    chosen = os.environ["OPKILN_DEVICE_PYTHON"]
    if chosen.startswith("~/"):  # Shells do not expand it after `=`.
        chosen = env["HOME"] + chosen[1:]
    python = shutil.which(
        os.path.join(env["PWD"], chosen) if os.sep in chosen else chosen, path=env.get("PATH")
    )
    if python is None:
        sys.exit(f"--device_python={chosen} is not a program.")
    env["PYTHONPATH"] = os.pathsep.join(
        filter(None, [os.environ["PYTHONPATH"], env.get("PYTHONPATH")])
    )
    return python, env


def _with_one_filter(arguments: list[str]) -> list[str]:
    """pytest heeds only its last -k, but the target's cases and --test_filter must hold too."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-k")
    known, others = parser.parse_known_args(arguments)
    filters = known.k, os.environ.get("OPKILN_TEST_CASES"), os.environ.get("TESTBRIDGE_TEST_ONLY")
    return [*others, "-k", " and ".join(f"({each})" for each in filters if each)]


def main() -> None:
    python, env = sys.executable, {}
    mode = os.environ.get("OPKILN_TEST_MODE")
    if mode == "device":
        python, env = _users_interpreter()
    else:
        from tests.mock_device import real_driver  # The targets for a real GPU have no mock.

        env = {"OMP_WAIT_POLICY": "passive"}  # Other tests could use the core that torch spins on.
        env["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's threads spin in every process that imports it.
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # None is used, and they take half a second.
        env["PYTHONPATH"] = f"{os.environ['PYTHONPATH']}:{processes.STARTUP}"
        env |= real_driver.hidden()
        env |= processes.address_sanitizer() if mode == "asan" else {}

    # Beside Triton, older DeepSpeeds write there on import. By default it is the read-only home.
    env["TRITON_CACHE_DIR"] = f"{os.environ['TEST_TMPDIR']}/triton"
    arguments = [f"--basetemp={os.environ['TEST_TMPDIR']}/pytest"]
    arguments += [f"--junitxml={os.environ['XML_OUTPUT_FILE']}", *_with_one_filter(sys.argv[1:])]
    os.execve(python, [python, "-m", "pytest", *arguments], os.environ | env)


if __name__ == "__main__":
    main()
