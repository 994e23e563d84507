"""Loading and launching code on the right GPU."""

import shutil
from types import SimpleNamespace

import pytest
import torch

import opkiln.optim
from opkiln import _code_objects, _placement
from tests.mock_device import memory
from tests.mock_device.session import mock_gpus
from tests.runtime.launching import loaded
from tests.support.adam import assert_all, ones_with_grad
from tests.support.wheels import narrow_to


def param_on(device, shape=3):
    param = ones_with_grad(shape, "cpu")
    memory.put(param, device)
    memory.put(param.grad, device)
    return param


def step(*params, **options):
    opkiln.optim.Adam(params, **{"lr": 0.1} | options).step()


@pytest.mark.parametrize("architecture", _code_objects.manifest().families["adam"])
def test_every_architecture_gets_its_own_code(architecture):
    with mock_gpus(architecture) as machine:
        step(param := param_on(0))
    assert_all(param, 0.9)
    assert loaded(machine) == {(0, architecture)}


@pytest.mark.parametrize(
    "gpus",
    [("gfx1100", "gfx1103"), ("gfx1100", "gfx803"), ("sm_90", "sm_87"), ("sm_90", "sm_61")],
    ids=str,
)
def test_no_code_for_one_gpu_stops_the_step_on_all(monkeypatch, gpus):
    narrow_to(monkeypatch, gpus[0])
    with mock_gpus(*gpus) as machine, pytest.raises(RuntimeError, match=f"for {gpus[1]}"):
        step(param_on(0), param_on(1))
    assert machine.launches == []


@pytest.mark.parametrize("gpus", [("gfx1100", "gfx1030"), ("sm_75", "sm_90")], ids=str)
def test_the_tensors_gpu_and_stream_are_used_and_the_current_gpu_kept(gpus):
    with mock_gpus(*gpus) as machine, machine.new_stream(0), machine.new_stream(1) as stream:
        step(param := param_on(1))
    assert_all(param, 0.9)
    assert loaded(machine) == {(1, gpus[1])}
    assert {(launch.device, launch.stream) for launch in machine.launches} == {(1, stream)}
    assert (machine.thread.device, machine.thread.contexts) == (0, [])
    assert machine.thread.capture_mode == 0


def test_one_step_over_gpus_of_both_wave_sizes():
    with mock_gpus("gfx1100", "gfx942", "gfx1100") as machine:
        params = [param_on(device, (4, 3)) for device in (2, 0, 1, 0, 2)]
        params[0].grad = params[0].grad.T.contiguous().T
        optimizer = opkiln.optim.Adam(params, lr=torch.tensor(0.1))
        optimizer.step()
        optimizer.step()
    assert_all(torch.cat(params), 0.8)
    assert loaded(machine) == {(0, "gfx1100"), (1, "gfx942"), (2, "gfx1100")}
    assert len(machine.modules) == 6  # Two families, once on each GPU.


def test_a_gradient_on_another_gpu_is_refused():
    with mock_gpus("gfx1100", "gfx1100") as machine:
        param = param_on(1)
        memory.put(param.grad, 0)
        with pytest.raises(ValueError, match="on GPU 1 like its parameter, but is on GPU 0"):
            step(param)
    assert machine.launches == []


@pytest.mark.parametrize(
    ("gpu", "function"),
    [
        *[
            ("gfx1100", f"hip{name}")
            for name in ("GetDevice", "SetDevice", "GetDevicePropertiesR0600", "ModuleLoadData")
        ],
        *[("gfx1100", f"hipModule{name}") for name in ("GetFunction", "LaunchKernel")],
        *[("sm_90", f"cu{name}") for name in ("DevicePrimaryCtxRetain", "CtxPushCurrent_v2")],
        *[("sm_90", f"cu{name}") for name in ("ModuleLoadData", "LaunchKernel")],
    ],
)
def test_a_failing_call_is_an_exception_and_the_next_step_works(gpu, function):
    with mock_gpus(gpu, gpu) as machine:
        optimizer = opkiln.optim.Adam([param := param_on(1)], lr=0.1)
        machine.fail_next(function, 2)
        with pytest.raises(RuntimeError, match=rf"{function}: .* \(error 2\)"):
            optimizer.step()
        thread = machine.thread
        assert (thread.device, thread.contexts, thread.capture_mode) == (0, [], 0)
        assert gpu == "sm_90" or thread.last_error == 0  # torch would take it for its own.
        optimizer.step()
    assert_all(param, 0.9)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:1000]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"adam", b"Adam", 1)),
    ],
)
def test_damaged_code_never_reaches_the_runtime(monkeypatch, tmp_path, damage):
    _code_objects.manifest()
    source = _code_objects._DIRECTORY / "gfx1100"
    (tmp_path / "gfx1100").mkdir()
    for path in source.iterdir():
        shutil.copyfile(path, tmp_path / "gfx1100" / path.name)
    damage(tmp_path / "gfx1100" / "adam.hsaco")
    monkeypatch.setattr(_code_objects, "_DIRECTORY", tmp_path)
    with mock_gpus("gfx1100") as machine, pytest.raises(RuntimeError, match="Reinstall opkiln"):
        step(param_on(0))
    assert "hipModuleLoadData" not in machine.calls


def test_a_steady_step_only_launches():
    with mock_gpus("gfx1100") as machine:
        optimizer = opkiln.optim.Adam([param_on(0)])
        optimizer.step()
        machine.calls.clear()
        optimizer.step()
    assert set(machine.calls) == {"hipGetDevice", "hipModuleLaunchKernel"}


@pytest.mark.parametrize(("hip_version", "vendor"), [("6.4.43482", "rocm"), (None, "cuda")])
def test_the_real_placement(monkeypatch, hip_version, vendor):
    monkeypatch.setattr(torch.version, "hip", hip_version)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda device: 0x100 + device, raising=False
    )
    on_second_gpu = SimpleNamespace(is_cuda=True, get_device=lambda: 1)
    assert _placement.placement(on_second_gpu) == (vendor, 1, 0x101)
    assert _placement.placement(torch.ones(1)) is None
