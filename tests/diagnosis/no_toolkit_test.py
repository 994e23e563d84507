"""DeepSpeed beside a ROCm torch, a card, and no toolkit of any kind."""

import os
import re
from pathlib import Path

import pytest

import opkiln
from opkiln import _catalog
from tests.support import processes, releases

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


def ds_report(home, version, **more):
    release = releases.site_packages(version)
    env = {"PYTHONPATH": f"{release}:{os.environ['PYTHONPATH']}", "HOME": str(home)}
    return processes.python(DS_REPORT, env=env | more, check=False)


@pytest.mark.older_release
def test_without_the_hook_the_import_fails(tmp_path):
    child = ds_report(tmp_path, "0.17.5", OPKILN_DEEPSPEED="0")
    assert "MissingCUDAException: CUDA_HOME does not exist" in child.stderr
    assert "imported" not in child.stdout


@pytest.mark.parametrize("version", releases.DEEPSPEED[1:])
def test_with_it_ds_report_lists_every_op_and_shows_ours_as_installed(tmp_path, version):
    child = ds_report(tmp_path, version)
    assert child.returncode == 0, child.stderr
    assert f"imported {version} cuda" in child.stdout
    assert re.search(r"torch hip version \.+ 6\.4", child.stdout)
    rows = dict(re.findall(r"^(\w+) \.* ?\S*\[(YES|NO)\].*\[(?:OKAY|NO)\]", child.stdout, re.M))
    served = {op.deepspeed_name for op in _catalog.OPS}
    assert {name for name, installed in rows.items() if installed == "YES"} == served & rows.keys()
    assert rows.keys() - served <= _catalog.NOT_SERVED.keys()
    if version == "0.20.3":  # The rest belong to the CPU accelerator, or to older releases.
        unlisted = (served | _catalog.NOT_SERVED.keys()) - rows.keys()
        assert unlisted == {"deepspeed_shm_comm", "deepspeed_ccl_comm", "sparse_attn"}
