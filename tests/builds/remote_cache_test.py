"""What a second clone compiles, once another machine has filled the cache."""

import pytest

from tests.builds.checkouts import NARROW, NO_DISK_CACHE, ROOT, CacheServer, Checkout, compiled, run

FLAGS = ["--config=remote", NO_DISK_CACHE, *NARROW]
BUILD = ["build", "//:wheel", *FLAGS]
FAMILIES = [
    source.stem for source in ROOT.glob("kernels/*/*.cu") if source.stem == source.parent.name
]


@pytest.fixture(scope="module")
def reader(source, server, cold_build, tmp_path_factory):
    with Checkout(source, tmp_path_factory.mktemp("reader")) as checkout:
        checkout.append("user.bazelrc", server.bazelrc)
        checkout.first_build = checkout.logged(*BUILD)
        checkout.first_wheel = checkout.wheel().read_bytes()
        yield checkout


def test_an_empty_output_base_compiles_nothing(reader, cold_build):
    assert len(reader.first_build) == len(cold_build.spawns)
    assert {each.runner for each in reader.first_build} == {"remote cache hit"}
    assert reader.first_wheel == cold_build.wheel


def test_its_tests_are_cached(reader, cold_build):
    spawns = reader.logged("test", cold_build.test, *FLAGS)
    assert "TestRunner" in {each.mnemonic for each in spawns}
    assert {each.runner for each in spawns} == {"remote cache hit"}


def test_a_new_architecture_compiles_only_its_kernels_and_uploads_nothing(reader, server):
    before = set(server.directory.rglob("*"))
    spawns = reader.logged(*BUILD, "--gfx=gfx942")
    assert compiled(spawns) == {f"kernels/{name}/gfx942/{name}.hsaco" for name in FAMILIES}
    assert set(server.directory.rglob("*")) == before


def test_editing_python_compiles_nothing(reader):
    reader.append("python/opkiln/__init__.py", "# Edited.\n")
    spawns = reader.logged(*BUILD)
    ran = {each.mnemonic for each in spawns if not each.was_cached}
    assert "FinishWheel" in ran
    assert not [each for each in ran if "Compile" in each or "Link" in each]


def test_editing_one_kernel_compiles_only_that(reader):
    reader.append("kernels/lion/lion.cu", "// Edited.\n")
    assert compiled(reader.logged(*BUILD)) == {
        "kernels/lion/gfx1100/lion.hsaco",
        "kernels/lion/sm_90/lion.cubin",
        *(f"kernels/lion/_objs/cpu.{each}/cpu.pic.o" for each in ("avx512", "avx2", "baseline")),
    }


def test_with_the_server_stopped_it_still_builds(reader, server):
    """It stays stopped, so this comes last."""
    run("git", "restore", ".", cwd=reader.path)
    reader.bazel("clean")
    assert compiled(reader.logged(*BUILD)) == set()
    server.stop()
    # What came from the cache is needed again, by a Bazel that has met the server and a new one.
    for architecture in ("gfx906", "gfx908"):
        assert len(compiled(reader.logged(*BUILD, f"--gfx={architecture}"))) == len(FAMILIES)
        assert architecture in reader.wheel().name
        reader.bazel("shutdown")


@pytest.mark.slow
def test_a_worker_builds_the_same_wheel_and_runs_a_test(source, plain, tmp_path):
    plain.bazel("build", "//:wheel", *NARROW)
    with (
        CacheServer(tmp_path / "server", "--with_worker") as grid,
        Checkout(source, tmp_path / "client") as client,
    ):
        client.append("user.bazelrc", grid.bazelrc)
        targets = ["//:wheel", "//tests/mock_device:kernel_tests_test", "--nobuild_tests_only"]
        spawns = client.logged("test", *targets, "--config=remote_exec", NO_DISK_CACHE, *NARROW)
        assert {each.mnemonic for each in spawns} >= {"CppLink", "GpuCompile", "TestRunner"}
        assert {each.runner for each in spawns} == {"remote"}
        assert client.wheel().read_bytes() == plain.wheel().read_bytes()
