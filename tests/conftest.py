import contextlib
import gc
import inspect
import logging
import random
import sys

import pytest

import tests.startup.sitecustomize  # noqa: F401  # For the bundle, which is not started by Bazel.
from tests.support import imports

inspect.getmodule = imports.module_of  # torch asks where each of its ops was defined.


def pytest_collection_finish():
    imports.freeze()


def pytest_runtest_logfinish():
    imports.freeze()  # torch and transformers import much on first use.


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        help="the architecture of a mock GPU to run on, not a real one; repeat it for several",
    )
    parser.addoption(
        "--machine_code",
        action="store_true",
        help="make the mock GPUs interpret AMD's code objects, in place of the host builds",
    )


def pytest_generate_tests(metafunc):
    mocks = metafunc.config.getoption("--device")
    if mocks and "gpu" in metafunc.fixturenames:
        metafunc.parametrize("gpu", mocks, indirect=True)


def _is_for_mocks(item, mocks):
    """What varies only the host's work would do just the same beside each other mock."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    varies_the_host = params.get("put") == "host" or params.get("reader") == "attributes"
    is_repeat = varies_the_host and params.get("gpu", mocks[0]) != mocks[0]
    return not (is_repeat or item.get_closest_marker("real_gpu"))


@pytest.hookimpl(tryfirst=True)  # Before -k leaves any out.
def pytest_collection_modifyitems(config, items):
    # pytest-xdist needs every worker to collect the same ids, and addresses differ between them.
    if unstable := [item.nodeid for item in items if " at 0x" in item.nodeid]:
        raise pytest.UsageError(*(f"{each} has an address in its id" for each in unstable))
    if mocks := config.getoption("--device"):
        left_out = {item for item in items if not _is_for_mocks(item, mocks)}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    # pytest listens to every logger, and torch's compiler prints each graph and guard for this one.
    trace = logging.getLogger("torch.__trace")
    trace.handlers = [each for each in trace.handlers if each.__module__.startswith("torch")]


@pytest.fixture
def gpu(request):
    """The GPU under test. With no real one and no --device, the test fails."""
    import torch

    from tests.support.gpus import MockGpu, RealGpu

    random.seed(0)  # DeepSpeed draws sparse layouts from it.
    if not request.config.getoption("--device"):
        if not torch.cuda.is_available():
            pytest.fail(f"torch {torch.__version__} of {sys.executable} sees no GPU", pytrace=False)
        torch.manual_seed(0)
        yield RealGpu()
        torch.cuda.synchronize()  # A fault belongs to the test that caused it.
        if torch.cuda.memory_reserved() > 2**32:  # Other workers share the card.
            gc.collect()
            torch.cuda.empty_cache()
        return

    from tests.mock_device.session import mock_gpus

    # `torch.manual_seed` would also format a traceback for each kind of GPU that is not there.
    torch.default_generator.manual_seed(0)
    mock = mock_gpus(request.param, machine_code=request.config.getoption("--machine_code"))
    with mock as machine, contextlib.ExitStack() as cleanup:
        yield MockGpu(machine, cleanup)
    if request.node.get_closest_marker("launches_nothing"):
        assert machine.launches == []
    else:
        assert machine.launches, "no kernel ran"


@pytest.fixture(params=["gpu", pytest.param("host", marks=pytest.mark.launches_nothing)])
def put(request, gpu, monkeypatch):
    """Takes a tensor to the GPU in one run of the test, and to the host in another."""
    if request.param == "host" and request.config.getoption("--device"):
        # The mock cannot follow what is allocated inside an op, or by autograd.
        monkeypatch.setattr("tests.mock_device.memory.default", None)
    return gpu.on_gpu if request.param == "gpu" else gpu.on_host


@pytest.fixture(params=["c_functions", "attributes"])
def reader(request, monkeypatch):
    """Reads tensors through torch's C functions, and then as under a torch that lacks one."""
    import torch

    from opkiln import _native
    from opkiln._core import tensor_reader

    assert tensor_reader.READER.has_c_functions
    if request.param == "attributes":
        older = _native.TensorReader(
            torch.ones(1), torch.nn.Parameter, tensor_reader.describe, use_c_functions=False
        )
        monkeypatch.setattr(tensor_reader, "READER", older)
