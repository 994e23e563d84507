"""A test gets only the parts that it lists in `uses`. This one has softmax and the hook."""

from pathlib import Path

import pytest
import torch

import opkiln
from opkiln import _catalog, _code_objects, _native, ops
from opkiln.deepspeed._hook import serving

ROOT = Path(opkiln.__file__).parent
RUNFILES = ROOT.parents[1]


def test_it_has_one_family_for_one_architecture():
    families = _code_objects.manifest().families
    assert {name: list(built) for name, built in families.items()} == {"softmax": ["gfx1100"]}
    assert [path.name for path in RUNFILES.glob("kernels/*/*")] == ["softmax.wave32.plain.so"]


def test_the_host_code_of_other_families_is_not_linked():
    assert _native.kernel_facts("softmax_streamed", "gfx1100")[0]
    assert not _native.kernel_facts("norm_streamed", "gfx1100")[0]
    with pytest.raises(RuntimeError):
        _native.cpu_kernel("baseline", "adam_float32")


def test_it_has_no_other_package_nor_the_readme_nor_a_wheel():
    packages = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    assert packages == {"_core", "deepspeed", "ops"}
    assert [*RUNFILES.glob("README.md"), *RUNFILES.rglob("*.whl")] == []


def test_another_family_says_what_to_add():
    assert ops.softmax(torch.zeros(2), 0).tolist() == [0.5, 0.5]
    with pytest.raises(BaseException, match=r'calls rms_norm\. Add "norm" to `uses`'):
        ops.rms_norm(torch.zeros(2), 2)


def test_another_of_deepspeeds_ops_says_what_to_add():
    (op,) = (op for op in _catalog.OPS if op.deepspeed_name == "cpu_adam")
    with pytest.raises(BaseException, match=r'loads cpu_adam\. Add "deepspeed/cpu_adam" to `uses`'):
        serving.ServedOp(op, load_own=None)
