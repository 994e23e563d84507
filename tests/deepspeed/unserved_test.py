"""Before DeepSpeed compiles an op that opkiln lacks, one line says why."""

import importlib
import sys
from types import SimpleNamespace

import pytest

import opkiln.deepspeed
from opkiln.deepspeed._hook import serving

opkiln.deepspeed.enable()
from deepspeed import git_version_info  # noqa: E402
from deepspeed.ops.op_builder import builder as builders  # noqa: E402

CLASSES = {
    "gds": "GDSBuilder",
    "dc": "DeepCompileBuilder",
    "custom_collective": "CustomCollectiveBuilder",
    "fused_glu": "FusedGLUBuilder",
}
REASONS = {"gds": "cuFile", "dc": "NCCL", "custom_collective": "IPC", "fused_glu": "prototype"}
pytestmark = pytest.mark.parametrize("name", CLASSES)


@pytest.fixture
def builder(name, monkeypatch):
    """DeepSpeed's builder, whose compiler only says that it ran."""

    def jit_load(self, verbose=True):
        print("compiling", self.name, file=sys.stderr)
        return SimpleNamespace()

    for base in (builders.OpBuilder, builders.CUDAOpBuilder):
        monkeypatch.setattr(base, "jit_load", jit_load)
    monkeypatch.setattr(sys, "_deepspeed_pin_memory_op_module", SimpleNamespace(), raising=False)
    serving._say_once.cache_clear()
    return getattr(importlib.import_module(f"deepspeed.ops.op_builder.{name}"), CLASSES[name])()


def test_the_line_comes_once_and_before_the_compiler(name, builder, capsys):
    builder.load()
    builder.load()
    line, *rest = capsys.readouterr().err.splitlines()
    assert line.startswith(f"opkiln leaves {name} for DeepSpeed to compile: it ")
    assert REASONS[name] in line
    assert rest == [f"compiling {name}"] * 2


def test_a_user_who_skips_the_op_is_not_told(name, builder, capsys, monkeypatch):
    monkeypatch.setenv("OPKILN_DEEPSPEED_SKIP", CLASSES[name])
    builder.load()
    assert capsys.readouterr().err == f"compiling {name}\n"


def test_nor_is_one_who_has_it_prebuilt(name, builder, capsys, monkeypatch):
    monkeypatch.setitem(git_version_info.installed_ops, name, True)
    monkeypatch.setitem(sys.modules, builder.absolute_name(), SimpleNamespace())
    monkeypatch.setattr(builders.OpBuilder, "_loaded_ops", {})
    for check in ("validate_torch_version", "validate_torch_op_version"):
        monkeypatch.setattr(builder, check, lambda recorded: None)
    builder.load()
    assert capsys.readouterr().err == ""


def test_asking_whether_it_could_be_compiled_says_nothing(name, builder, capsys):
    builder.is_compatible()
    assert "opkiln" not in capsys.readouterr().err
