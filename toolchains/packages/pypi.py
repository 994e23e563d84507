"""What tests, linters and the cache server import. None of it goes into the wheel."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from . import cache, conda

REQUIREMENTS = cache.LOCKS / "development.txt"
# The locked CPython of each environment. BuildGrid needs a newer one than the tests run on.
PYTHONS = {"development": "python_311", "cache_server": "python_312"}


def _variables() -> dict[str, str]:
    # DeepSpeed is an sdist, whose setup.py looks for a toolkit unless it is told there is no GPU.
    env = {**os.environ, "DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0"}
    env.pop("PYTHONPATH", None)
    env.pop("PYTHONHOME", None)
    return env


def interpreter(name: str) -> Path:
    """Returns the CPython of a conda lock, such as `python_311`."""
    lock = conda.lock_path(name)
    prefix = cache.directory("python", lock.read_text(), lambda path: conda.unpack(lock, path))
    return prefix / "bin" / "python3"


def create_environment(path: Path, python: str, *pip_arguments: str | Path) -> Path:
    """Makes a virtual environment in `path`, and returns its interpreter."""
    cache.run([interpreter(python), "-m", "venv", path], env=_variables())
    pip: list[str | Path] = [path / "bin" / "python", "-m", "pip"]
    cache.run([*pip, "install", "--use-pep517", "--no-compile", *pip_arguments], env=_variables())
    return path / "bin" / "python"


def _forget_time_and_place(site: Path) -> None:
    """These files are inputs of tests, whose results other machines should find in a cache."""
    for record in site.glob("*.dist-info/RECORD"):  # Scripts, whose first line is a path.
        record.write_text(re.sub(r"(?m)^\.\./.*\n", "", record.read_text()))
    compile_all = (
        "import compileall, py_compile, sys; compileall.compile_dir(sys.argv[1], maxlevels=99, "
        "force=True, quiet=2, stripdir=sys.argv[1], "
        "invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)"
    )
    cache.run([interpreter(PYTHONS["development"]), "-I", "-c", compile_all, site])


def _key(environment: str, *requirements: str) -> str:
    return "\n".join(["2", conda.lock_path(PYTHONS[environment]).read_text(), *requirements])


def site_packages(environment: Path) -> Path:
    (site,) = environment.glob("lib/python3.*/site-packages")
    return site


def development_environment(torch: str = "") -> Path:
    """`torch` is a version to take in place of the locked one."""
    if not re.fullmatch(r"(\d+\.\d+\.\d+)?", torch):
        raise cache.FetchError(f"OPKILN_TEST_TORCH must be a version such as 2.4.1, not {torch!r}.")
    pins = [
        f"torch=={torch}" if torch and line.startswith("torch==") else line
        for line in REQUIREMENTS.read_text().splitlines()
        if not line.startswith("#")
    ]

    def fill(path: Path) -> None:
        create_environment(path, PYTHONS["development"], *pins)
        _forget_time_and_place(site_packages(path))

    return cache.directory("development", _key("development", *pins), fill)


def _apart(name: str, *pip_arguments: str, with_torch: bool) -> Path:
    """Returns a directory of packages that belong to no environment."""

    def fill(path: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            environment = development_environment() if with_torch else Path(scratch)
            if not with_torch:
                cache.run([interpreter(PYTHONS["development"]), "-I", "-m", "venv", scratch])
            pip: list[str | Path] = [environment / "bin" / "python", "-m", "pip", "install"]
            options = ["--no-compile", "--use-pep517", f"--target={path}"]
            cache.run([*pip, *options, *pip_arguments], env=_variables())
        shutil.rmtree(path / "bin")
        _forget_time_and_place(path)

    return cache.directory(name, _key("development", *pip_arguments), fill)


def deepspeed_release(version: str) -> Path:
    """Returns that release alone, to go in front of the development environment's packages."""
    # Without isolation, setup.py sees the torch that the release will run on and records it.
    options = ["--no-deps", "--no-build-isolation"]
    return _apart("deepspeed", *options, f"deepspeed=={version}", with_torch=True)


def kernel_test_packages() -> Path:
    """Returns pytest and what reads code objects. Other projects' tests should not need torch."""
    names = "iniconfig|msgpack|packaging|pluggy|pyelftools|pygments|pytest"
    pins = re.findall(rf"(?im)^(?:{names})==.*", REQUIREMENTS.read_text())
    return _apart("kernel-tests", *pins, with_torch=False)


def cache_server_environment() -> Path:
    lock = cache.LOCKS / "cache_server.txt"
    return cache.directory(
        "cache-server",
        _key("cache_server", lock.read_text()),
        lambda path: create_environment(path, PYTHONS["cache_server"], "--requirement", lock),
    )
