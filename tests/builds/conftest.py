"""One cold build serves most tests: a hostile clone's, which also fills the remote cache."""

from types import SimpleNamespace

import pytest

from tests.builds import checkouts
from tests.builds.checkouts import NARROW, CacheServer, Checkout
from tests.builds.environments import Environment
from tests.builds.hostile import HostileCheckout

TEST = "//tests/mock_device:kernel_tests_test"


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return checkouts.snapshot(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def plain(source, tmp_path_factory):
    """A clone with this machine's own settings and disk cache."""
    with Checkout(source, tmp_path_factory.mktemp("plain")) as checkout:
        yield checkout


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with CacheServer(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def hostile(source, plain, tmp_path_factory):
    plain.bazel("build", "//tests/builds:later_clock.so")
    clock = plain.path / "bazel-bin/tests/builds/later_clock.so"
    with HostileCheckout(source, tmp_path_factory.mktemp("hostile"), clock) as checkout:
        checkout.bazel("build", "--nobuild", "//:wheel", TEST, *NARROW)
        checkout.move_home()
        yield checkout


@pytest.fixture(scope="session")
def cold_build(hostile, server):
    hostile.append("user.bazelrc", server.bazelrc)
    flags = ["--config=remote_write", *NARROW]
    spawns = hostile.logged("build", "//:wheel", *flags, *hostile.sandbox)
    wheel = hostile.wheel().read_bytes()
    hostile.bazel("test", TEST, *flags)  # Bazel's test runner needs the host's bash.
    return SimpleNamespace(spawns=spawns, wheel=wheel, test=TEST)
