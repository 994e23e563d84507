"""Who gets to provide an op: the hook never leaves a user worse off than without it."""

import inspect
import sys
from types import SimpleNamespace

import deepspeed
import pytest
import torch
from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder
from deepspeed.ops.op_builder.builder import MissingCUDAException, OpBuilder
from deepspeed.ops.op_builder.cpu import AsyncIOBuilder, PinMemoryBuilder, ShareMemCommBuilder
from deepspeed.ops.op_builder.fused_adam import FusedAdamBuilder as GpuFusedAdamBuilder
from deepspeed.ops.op_builder.gds import GDSBuilder
from deepspeed.ops.op_builder.inference_core_ops import InferenceCoreBuilder
from deepspeed.ops.op_builder.quantizer import QuantizerBuilder

import opkiln.deepspeed
from opkiln.deepspeed._hook.serving import ServedOp
from tests.mock_device import memory
from tests.mock_device.session import mock_gpus
from tests.support.adam import assert_all
from tests.support.wheels import narrow_to


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    """Stands in for DeepSpeed's whole build step."""
    compiler = SimpleNamespace(built=[], calls=[], works=True)
    module = SimpleNamespace(multi_tensor_adam=lambda *args: compiler.calls.append(args), new=42)

    compiler.module = module

    def jit_load(builder, verbose=True):
        if not compiler.works:
            raise MissingCUDAException("CUDA_HOME does not exist")
        compiler.built.append(builder.name)
        return module

    for builder in (
        FusedAdamBuilder,
        GpuFusedAdamBuilder,
        CPUAdamBuilder,
        InferenceCoreBuilder,
        QuantizerBuilder,
    ):
        monkeypatch.setattr(builder, "jit_load", jit_load)
    opkiln.deepspeed.enable()
    return compiler


@pytest.fixture
def machine():
    with mock_gpus("gfx1100", "gfx1030") as machine:
        yield machine


def step(op, device):
    lists = [[memory.put(torch.full([3], value), device)] for value in (1.0, 1.0, 0.0, 0.0)]
    op.multi_tensor_adam(65536, None, lists, 0.1, 0.9, 0.999, 1e-8, 1, 1, 1, 0.0)
    return lists[1][0]


@pytest.mark.parametrize("builder", [FusedAdamBuilder, GpuFusedAdamBuilder])
def test_both_of_deepspeeds_builders_are_served(machine, compiler, builder):
    assert builder().is_compatible()
    assert_all(step(builder().load(verbose=False), 1), 0.9)
    assert compiler.built == []


def test_enabling_twice_wraps_once():
    load = OpBuilder.load
    opkiln.deepspeed.enable()
    assert OpBuilder.load is load


def test_deepspeeds_own_build_is_given_its_own_enums(machine, compiler, monkeypatch):
    narrow_to(monkeypatch, "gfx1100")
    compiler.module.Asymmetric, compiler.module.quantize = "its own", lambda *args: args[1:]
    op = QuantizerBuilder().load()
    assert op.quantize(memory.put(torch.ones(8), 1), 1, 8, op.Asymmetric) == (1, 8, "its own")


def test_with_no_gpu_the_cpu_accelerator_is_served(compiler):
    assert deepspeed.git_version_info.installed_ops["fused_adam"]
    assert_all(step(FusedAdamBuilder().load(), memory.HOST), 0.9)
    assert compiler.built == []


def test_a_cpu_op_needs_no_code_for_the_gpu(machine, monkeypatch):
    narrow_to(monkeypatch, "gfx942")
    assert isinstance(CPUAdamBuilder().load(), ServedOp)


def test_the_cpu_accelerator_gets_the_builders_that_it_lacks():
    assert isinstance(deepspeed.ops.op_builder.FusedLambBuilder().load(), ServedOp)
    assert isinstance(deepspeed.ops.lamb.FusedLamb([torch.ones(1)]).fused_lamb_cuda, ServedOp)
    assert deepspeed.ops.__compatible_ops__["fused_lamb"]


def test_an_op_that_keeps_state_is_not_mixed_with_deepspeeds(compiler):
    with pytest.raises(AttributeError, match=r"no function new.*OPKILN_DEEPSPEED_SKIP=cpu_adam"):
        _ = CPUAdamBuilder().load().new
    assert compiler.built == []


def test_on_another_accelerator_the_op_is_deepspeeds(compiler, monkeypatch):
    monkeypatch.setattr(deepspeed.get_accelerator(), "device_name", lambda: "meta")
    assert not deepspeed.git_version_info.installed_ops["fused_adam"]
    FusedAdamBuilder().load()
    assert compiler.built == ["fused_adam"]


@pytest.mark.parametrize(
    ("value", "skipped"),
    [
        ("fused_adam", True),
        (" cpu_adam; FUSED_ADAM,", True),
        ("FusedAdam", True),
        ("fused_adam2", False),
        ("", False),
    ],
)
def test_skipping(machine, compiler, monkeypatch, value, skipped):
    monkeypatch.setenv("OPKILN_DEEPSPEED_SKIP", value)
    FusedAdamBuilder().load()
    assert compiler.built == ["fused_adam"] * skipped
    assert deepspeed.git_version_info.installed_ops.get("fused_adam") != skipped


def test_a_typo_that_is_set_after_the_import_is_named_once(machine, monkeypatch, capsys):
    monkeypatch.setenv("OPKILN_DEEPSPEED_SKIP", "fused_adma")
    assert all(isinstance(FusedAdamBuilder().load(), ServedOp) for _ in range(2))
    assert capsys.readouterr().err.count("'fused_adma', which names no op") == 1


@pytest.mark.parametrize(
    ("version", "served"), [("0.13.5", False), ("0.14.0", True), ("1.0", True)]
)
def test_releases(machine, monkeypatch, version, served):
    monkeypatch.setattr(deepspeed, "__version__", version)
    assert isinstance(FusedAdamBuilder().load(), ServedOp) == served


def test_with_no_code_deepspeed_builds_or_the_error_names_the_wheel(machine, compiler, monkeypatch):
    narrow_to(monkeypatch, "gfx942")
    assert not deepspeed.git_version_info.installed_ops["fused_adam"]
    FusedAdamBuilder().load()
    assert compiler.built == ["fused_adam"]

    compiler.works = False
    with pytest.raises(RuntimeError, match=r"(?s)--config=rocm --gfx=gfx1100`.*CUDA_HOME"):
        FusedAdamBuilder().load()


def test_each_gpu_gets_whichever_op_can_run_on_it(machine, compiler, monkeypatch):
    narrow_to(monkeypatch, "gfx1030")
    op = FusedAdamBuilder().load()
    assert_all(step(op, 1), 0.9)
    assert compiler.built == []
    assert_all(step(op, 0), 1.0)
    assert len(compiler.calls) == 1


def test_a_planned_function_does_too_by_position_and_by_keyword(machine, compiler, monkeypatch):
    narrow_to(monkeypatch, "gfx1030")
    compiler.module.bias_activation = lambda *args, **kwargs: compiler.calls.append(kwargs)
    op = InferenceCoreBuilder().load()
    for device, expected in (1, [0.0, 2.0]), (0, [-1.0, 2.0]):
        first, second = (memory.put(torch.tensor([-1.0, 2.0]), device) for _ in range(2))
        op.bias_activation(first, None, 1)
        op.bias_activation(second, activation_type=1, bias=None)
        assert first.tolist() == second.tolist() == expected
    assert compiler.calls == [{}, {"activation_type": 1, "bias": None}]
    with pytest.raises(ValueError, match="activation_type must be one of"):
        op.bias_activation(first, None, 3)
    with pytest.raises(TypeError, match=r"bias_activation\(\): missing .*activation_type"):
        op.bias_activation(first, None)
    assert op.bias_activation.__name__ == "bias_activation"
    assert str(inspect.signature(op.bias_activation)) == "(activation, bias, activation_type)"


def test_fused_adams_condensed_step_does_too(machine, compiler, monkeypatch):
    narrow_to(monkeypatch, "gfx1030")
    params = [memory.put(torch.ones(3), 0) for _ in range(100)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = deepspeed.ops.adam.FusedAdam(params)
    optimizer.step()
    optimizer.step()
    assert [[len(each) for each in call[2]] for call in compiler.calls] == [[100] * 4] * 2


def test_fused_lambs_gathered_calls_do_too(machine, monkeypatch):
    narrow_to(monkeypatch, "gfx1030")
    own = SimpleNamespace(lamb=lambda *args: torch.tensor([42.0]))
    monkeypatch.setattr(deepspeed.ops.op_builder.FusedLambBuilder, "jit_load", lambda *_: own)
    params = [memory.put(torch.ones(3), device) for device in (1, 0)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = deepspeed.ops.lamb.FusedLamb(params, lr=0.1)
    optimizer.step()
    assert optimizer.get_lamb_coeffs() == pytest.approx([0.1**0.5, 42], rel=1e-5)
    assert_all(params[0], 1 - 0.1 * 0.1**0.5)


def test_code_that_the_runtime_will_not_load(machine, compiler, capsys):
    op = FusedAdamBuilder().load()
    machine.fail_next("hipModuleLoadData", 200)
    step(op, 1)
    assert len(compiler.calls) == 1
    assert "(error 200) Leaving fused_adam to DeepSpeed" in capsys.readouterr().err


def test_a_function_that_we_lack_is_deepspeeds(machine, compiler):
    op = FusedAdamBuilder().load()
    assert not hasattr(op, "__file__")
    assert compiler.built == []
    assert op.new == 42

    compiler.works = False
    with pytest.raises(AttributeError, match=r"(?s)no function new.*CUDA_HOME"):
        _ = op.new


def test_a_later_subclass_that_overrides_load(machine, compiler):
    class Later(FusedAdamBuilder):
        def load(self, verbose=False):
            return super().load(verbose)

    op = Later().load()
    assert isinstance(op, ServedOp)
    assert op.new == 42


@pytest.mark.parametrize(("base", "served"), [(FusedAdamBuilder, True), (GDSBuilder, False)])
def test_a_probe_that_raises(machine, base, served):
    class WithoutToolkit(base):
        def is_compatible(self, verbose=False):
            raise MissingCUDAException("CUDA_HOME does not exist")

    builder = WithoutToolkit()
    assert builder.is_compatible() == served
    assert builder.error_log == "CUDA_HOME does not exist"


@pytest.mark.parametrize("builder", [AsyncIOBuilder, PinMemoryBuilder, ShareMemCommBuilder])
def test_host_ops_need_neither_compiler_nor_library(monkeypatch, capsys, builder):
    monkeypatch.setattr(OpBuilder, "has_function", pytest.fail)
    assert builder().is_compatible(verbose=True)
    assert "libaio" not in capsys.readouterr().out
    op = builder().load()
    assert isinstance(op, ServedOp)
    with pytest.raises(AttributeError, match=f"OPKILN_DEEPSPEED_SKIP={builder.NAME}"):
        op.something_new  # noqa: B018


@pytest.fixture
def pinning_builds(monkeypatch, compiler):
    monkeypatch.setattr(sys, "_deepspeed_pin_memory_op_module", None, raising=False)
    for builder in (AsyncIOBuilder, PinMemoryBuilder, GDSBuilder):
        monkeypatch.setattr(builder, "jit_load", FusedAdamBuilder.jit_load)
    return compiler.built


def test_gds_gets_deepspeeds_own_pin_memory_and_everyone_else_ours(pinning_builds):
    assert isinstance(PinMemoryBuilder().load(), ServedOp)
    assert not isinstance(GDSBuilder().load(), ServedOp)
    assert pinning_builds == ["pin_memory", "gds"]
    assert isinstance(PinMemoryBuilder().load(), ServedOp)
    assert isinstance(AsyncIOBuilder().load(), ServedOp)


@pytest.mark.parametrize("has_libaio", [False, True])
def test_gds_still_asks_for_libaio(monkeypatch, has_libaio):
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", "cuda")
    monkeypatch.setattr(
        OpBuilder, "has_function", lambda self, funcname, *_, **__: has_libaio or "cu" in funcname
    )
    assert GDSBuilder().is_compatible() == has_libaio


@pytest.mark.parametrize("skipped", ["async_io", "pin_memory"])
def test_async_io_and_pin_memory_are_skipped_together(monkeypatch, pinning_builds, skipped):
    monkeypatch.setenv("OPKILN_DEEPSPEED_SKIP", skipped)
    assert not isinstance(AsyncIOBuilder().load(), ServedOp)
    assert pinning_builds == ["pin_memory", "async_io"]
    assert not isinstance(PinMemoryBuilder().load(), ServedOp)
