"""From source to an environment, as pip and uv take it."""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from tests.builds.checkouts import run
from toolchains.packages import cache, pypi

TOOLS = Path(sys.executable).parent
DESCRIBE = """
import json, opkiln._code_objects, opkiln._native, sys
manifest = opkiln._code_objects.manifest()
assert opkiln._native.__file__.startswith(sys.prefix)
opkiln._native.cpu_kernel("baseline", "adam_float32")
print(json.dumps([manifest.version, sorted(manifest.families["adam"])]))
"""


class Environment:
    """A new one, with no pip of its own."""

    def __init__(self, folder, python="python_311"):
        self.folder, self.python = folder, folder / "venv/bin/python"
        run(pypi.interpreter(python), "-m", "venv", "--without-pip", folder / "venv")

    def manage(self, installer, verb, *arguments, cwd=None, check=True):
        python = f"--python={self.python}"
        command = {
            "pip": [sys.executable, "-m", "pip", python, "--no-cache-dir", verb],
            "uv": [TOOLS / "uv", "--no-cache", "pip", verb, python],
        }[installer]
        return run(*command, *arguments, cwd=cwd or self.folder, check=check)

    def opkiln(self):
        """Returns its version and its architectures."""
        return json.loads(run(self.python, "-c", DESCRIBE, cwd=self.folder).stdout)

    def files(self):
        return {
            path: path.read_bytes()
            for path in (self.folder / "venv").rglob("*")
            if path.is_file() and "__pycache__" not in path.parts
        }


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def test_pip_installs_a_folder_for_both_vendors_and_leaves_it_clean(environment, source):
    environment.manage("pip", "install", ".", cwd=source)
    version, architectures = environment.opkiln()
    assert ("+" in version, len(architectures)) == (False, 35)
    assert "report" in run(environment.python.with_name("opkiln"), "--help").stdout
    left = run("git", "status", "--porcelain", "--ignored", cwd=source).stdout.splitlines()
    assert [line for line in left if not line.endswith(("__pycache__/", "MODULE.bazel.lock"))] == []


@pytest.mark.parametrize(
    ("installer", "where", "settings", "architectures"),
    [
        ("pip", "git+{url}", ["gfx=gfx1100", "gfx=GFX942;gfx90a"], ["gfx1100", "gfx90a", "gfx942"]),
        ("uv", "{path}", ["sm=9.0"], ["sm_90"]),
        ("uv", "git+{url}", ["gfx=gfx1100", "sm=80,90"], ["gfx1100", "sm_80", "sm_90"]),
    ],
)
def test_settings_narrow_the_build(environment, source, installer, where, settings, architectures):
    where = where.format(path=source, url=source.as_uri())
    environment.manage(installer, "install", where, *(f"-C{each}" for each in settings))
    assert environment.opkiln()[1] == architectures


@pytest.mark.parametrize(
    ("setting", "message"),
    [("arch=gfx1100", "not `-C arch`"), ("gfx=$(true)", "--gfx does not know $(true). Valid")],
)
def test_a_first_run_explains_a_wrong_setting(
    environment, source, tmp_path, monkeypatch, setting, message
):
    """Bazel is installed anew, in a build environment that uv gives no pip unless asked."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/archives").symlink_to(cache.root() / "archives")
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
    result = environment.manage("uv", "install", source, f"-C{setting}", check=False)
    shutil.rmtree(tmp_path / "cache")
    assert (result.returncode != 0, message in result.stderr) == (True, True), result.stderr


def test_an_sdist_installs_and_makes_itself_again(environment, source, tmp_path):
    def sdist_of(folder, output):
        run(
            TOOLS / "uv",
            "--no-cache",
            "build",
            "--sdist",
            f"--python={sys.executable}",
            "-o",
            output,
            folder,
        )
        (sdist,) = output.glob("*.tar.gz")
        return sdist

    sdist = sdist_of(source, tmp_path / "first")
    run(TOOLS / "twine", "check", "--strict", sdist)
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (unpacked,) = (tmp_path / "unpacked").iterdir()
    assert sdist_of(unpacked, tmp_path / "second").read_bytes() == sdist.read_bytes()
    environment.manage("pip", "install", sdist, "-Cgfx=gfx1100")
    assert environment.opkiln()[1] == ["gfx1100"]


@pytest.mark.parametrize("minor", range(10, 15))
def test_the_one_wheel_loads_under_each_python(whole_wheel, tmp_path, minor):
    environment = Environment(tmp_path, f"python_3{minor}")
    environment.manage("uv", "install", "--no-deps", whole_wheel)
    assert run(environment.python, "--version").stdout.startswith(f"Python 3.{minor}.")
    assert len(environment.opkiln()[1]) == 35


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_uninstalling_leaves_deepspeed_as_it_was(environment, whole_wheel, installer):
    site = pypi.site_packages(environment.folder / "venv")
    run("cp", "-r", pypi.site_packages(TOOLS.parent) / "deepspeed", site)
    (site / "torch.pth").write_text(f"{pypi.site_packages(TOOLS.parent)}\n")
    is_hooked = "from deepspeed.ops.op_builder import builder as b; print(vars(b.OpBuilder.load))"
    environment.manage(installer, "install", "--no-deps", "absl-py")
    before = environment.files()

    environment.manage(installer, "install", "--no-deps", whole_wheel)
    assert "serves_opkiln" in run(environment.python, "-c", is_hooked).stdout
    environment.manage(installer, "uninstall", *["--yes"] * (installer == "pip"), "opkiln")
    assert environment.files() == before
    assert run(environment.python, "-c", is_hooked).stdout.endswith("{}\n")


def test_the_wheel_is_fit_to_publish(whole_wheel):
    run(TOOLS / "twine", "check", "--strict", whole_wheel)
    verdict = " ".join(run(TOOLS / "auditwheel", "show", whole_wheel).stdout.split())
    minor = int(verdict.partition('platform tag: "manylinux_2_')[2].partition("_")[0])
    assert minor <= 28, verdict
