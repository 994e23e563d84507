"""DeepSpeed 0.17.5 beside a ROCm torch, a card, and no toolkit of any kind."""

import os
import re
from pathlib import Path

import pytest

import opkiln
from tests.support import processes

DS_REPORT = f"""
    import functools, site, types, torch, torch.utils.cpp_extension as toolkit, torch._dynamo
    from tests.mock_device.session import mock_gpus
    site.addsitedir({str(Path(opkiln.__file__).parents[1])!r})  # Runs opkiln.pth.

    torch.version.hip, torch.version.cuda = "6.4.43484", None
    toolkit.CUDA_HOME = toolkit.ROCM_HOME = None
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
    torch.cuda.get_device_capability = lambda *_: (11, 0)
    torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=11, minor=0)
    empty = torch.empty  # On the mock, CPU tensors stand for the GPU's.
    torch.empty = lambda *args, device=None, **options: empty(*args, **options)

    with mock_gpus("gfx1100") as machine:
        import deepspeed
        assert machine.calls == [], "a process that has started the runtime cannot fork"
        print("imported", deepspeed.__version__, deepspeed.get_accelerator().device_name())
        from deepspeed import env_report
        env_report.cli_main()
"""


@pytest.fixture
def ds_report(tmp_path):
    release = processes.runfile("*deepspeed_0_17_5/site-packages")
    env = {"PYTHONPATH": f"{release}:{os.environ['PYTHONPATH']}", "HOME": str(tmp_path)}
    return lambda **more: processes.python(DS_REPORT, env=env | more, check=False)


def test_without_the_hook_the_import_fails(ds_report):
    child = ds_report(OPKILN_DEEPSPEED="0")
    assert "MissingCUDAException: CUDA_HOME does not exist" in child.stderr
    assert "imported" not in child.stdout


def test_with_it_the_import_and_ds_report_work(ds_report):
    child = ds_report()
    assert child.returncode == 0, child.stderr
    assert "imported 0.17.5 cuda" in child.stdout
    installed = re.findall(r"^(\w+) \.+ \S*\[YES\].*\[OKAY\]", child.stdout, re.MULTILINE)
    assert {"fused_adam", "fused_lamb", "cpu_adam"} <= set(installed)
    assert re.search(r"torch hip version \.+ 6\.4", child.stdout)
