"""The wheel depends on the source and the locks, and on nothing of the machine."""

import datetime
import io
import zipfile

import pytest

from tests.builds.checkouts import NARROW, NO_DISK_CACHE, WHOLE, Checkout


def assert_same_bytes(ours, theirs):
    first, second = (zipfile.ZipFile(io.BytesIO(each)) for each in (ours, theirs))
    assert [name for name in first.namelist() if first.read(name) != second.read(name)] == []
    assert ours == theirs


def assert_all_ran_here(spawns):
    assert {each.mnemonic for each in spawns} >= {"CppCompile", "CppLink", "GpuCompile"}
    assert {each.runner for each in spawns} == {"linux-sandbox"}


def test_a_hostile_clone_that_sees_only_glibc_builds_the_same_bytes(cold_build, plain):
    assert_all_ran_here(cold_build.spawns)
    plain.bazel("build", "//:wheel", *NARROW)
    assert_same_bytes(plain.wheel().read_bytes(), cold_build.wheel)


@pytest.mark.slow
def test_so_it_does_for_every_architecture_with_no_cache_on_either_side(hostile, source, tmp_path):
    hostile.bazel("clean")
    build = ["build", "//:wheel", NO_DISK_CACHE, *WHOLE]
    assert_all_ran_here(hostile.logged(*build, *hostile.sandbox))
    with Checkout(source, tmp_path) as other:
        assert_all_ran_here(other.logged(*build))
        assert_same_bytes(other.wheel().read_bytes(), hostile.wheel().read_bytes())


@pytest.mark.parametrize("name", ["host_file", "clock"])
def test_an_action_that_looked_at_the_host_would_be_caught(hostile, name):
    years = [(datetime.date.today() + datetime.timedelta(days)).year for days in (-1, 1)]
    conditions = {
        "host_file": "SEES_HOST",
        "clock": " || ".join(f"__DATE__[10] == '{year % 10}'" for year in years),
    }
    sees_host = '#if __has_include("/usr/bin/env")\n#define SEES_HOST 1\n#else\n#define SEES_HOST 0'
    check = f'static_assert({conditions[name]}, "not " "the host");'
    hostile.append(f"{name}/probe.cu", f"{sees_host}\n#endif\n{check}\n")
    hostile.append(
        f"{name}/BUILD.bazel",
        'load("//toolchains:defs.bzl", "gpu_kernel")\ngpu_kernel(name = "probe", src = "probe.cu")',
    )
    build = ["build", f"//{name}:probe", "--keep_going", NO_DISK_CACHE, *NARROW]
    errors = hostile.bazel(*build, *hostile.sandbox, check=False).stderr
    assert errors.count("not the host") == 2, errors  # Once from each vendor's compiler.
    hostile.bazel(*build)


def test_after_one_fetch_it_builds_with_no_network(plain):
    plain.bazel("build", "--nobuild", "//:wheel", *NARROW)
    plain.bazel("clean", "--expunge")
    # With no loopback either, Bazel's client could not reach a server.
    offline = ["unshare", "--user", "--map-root-user", "--net"]
    plain.bazel("--batch", "build", "//:wheel", *NARROW, through=offline)
    assert "+rocm.gfx1100.cuda.sm90-" in plain.wheel().name
