"""Every call that a release's Python makes on a served op fits opkiln's function."""

import importlib
import inspect
import re
import textwrap
from types import SimpleNamespace

import pytest

from opkiln._catalog import OPS
from tests.support import releases
from tests.workflows import call_sites

# Each `op.function` with a call that does not fit, and why it may stay so.
KNOWN_GAPS = {
    "cutlass_ops.moe_gemm": "The wrappers of the two mixed products bind it by mistake.",
    "ragged_ops.allocate_view_on": "Its file gives `allocate_view_like` the same variable.",
}
LACKED_BY_DEEPSPEED_TOO = {
    "fused_gemm_gelu_int8",
    "vector_matmul_int8",
    "layer_norm_fp16",
    "layer_norm_fp32",
}
# What a release lacks, and sparse_attn, whose module none loads.
# Each makes the builders of its collectives from strings, which nvme_test and backends_test cover.
NEVER_CALLED = {"sparse_attn", "deepspeed_shm_comm", "deepspeed_ccl_comm"}
REFLOW = {"reflow_cpu_adam", "reflow_cpu_lion"}
NOT_CALLED = {
    "0.14.5": NEVER_CALLED | REFLOW | {"pin_memory", "utils"},
    "0.17.5": NEVER_CALLED | REFLOW | {"pin_memory"},
    "0.20.3": NEVER_CALLED,
}
# The first two only probe async_io, and nvme_test runs the third.
UNFOLLOWED = {"perf_run_sweep.py", "validate_async_io.py", "partitioned_param_swapper.py"}


def fits(call, adapter):
    if call.function not in adapter.__all__ or call.positional is None or None in call.keywords:
        return False
    signature = inspect.signature(getattr(adapter, call.function))
    try:
        signature.bind(*range(call.positional), **dict.fromkeys(call.keywords))
    except TypeError:
        return False
    return True


def gaps(calls, adapters):
    served = [call for call in calls if call.op in adapters]
    return {f"{call.op}.{call.function}" for call in served if not fits(call, adapters[call.op])}


@pytest.mark.parametrize("version", releases.DEEPSPEED)
def test_every_call_fits(version):
    packages = releases.site_packages(version)
    assert (packages / f"deepspeed-{version}.dist-info").exists()
    release = call_sites.Release(packages / "deepspeed")
    followed = [op for op in OPS if "transformer" not in op.deepspeed_name]
    adapters = {op.deepspeed_name: importlib.import_module(op.adapter) for op in followed}

    calls = release.calls()
    assert set(adapters) - {call.op for call in calls} == NOT_CALLED[version]
    unfollowed = {place.partition(":")[0] for op, place in release.unfollowed() if op in adapters}
    assert unfollowed <= UNFOLLOWED
    assert gaps(calls, adapters) == KNOWN_GAPS.keys()


@pytest.mark.parametrize("version", releases.DEEPSPEED)
def test_the_transformer_ops_have_every_function_that_is_named(version):
    """These are chosen by dtype and passed around, so only their names can be read."""
    package = releases.site_packages(version) / "deepspeed"
    folders = "ops/transformer", "model_implementations", "runtime", "inference"
    text = "".join(path.read_text() for each in folders for path in (package / each).rglob("*.py"))
    named = set(re.findall(r"\b(?:inference|(?:\w+_)?cuda)_module\.(\w+)", text))
    assert len(named) > 40
    served = {name for op in OPS for name in importlib.import_module(op.adapter).__all__}
    attributes_of_a_layer = {"config", "workspace"}
    assert named - served <= LACKED_BY_DEEPSPEED_TOO | attributes_of_a_layer


def test_calls_are_followed_and_each_kind_of_gap_is_found(tmp_path):
    files = {
        "op_builder/all.py": """
            class OursBuilder:
                NAME = "ours"
            class OtherBuilder:
                NAME = "other"
            """,
        "ours/front.py": """
            op = OursBuilder().load()
            self.native = op
            self.kept = op.applied
            multi_tensor_applier(self.kept, 1, 2)
            op.right(1, second=2)
            op.short(1)
            op.renamed(1, other=2)
            op.unpacked(*arguments)
            """,
        "ours/subclass.py": "engine.optimizer.native.absent()",
        "other/front.py": "self.native = OtherBuilder().load()",
        "other/user.py": "engine.native.not_ours()\nbuilder = OursBuilder()",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    functions = dict.fromkeys(["right", "short", "renamed", "unpacked"], lambda first, second: None)
    functions["applied"] = lambda chunk_size, first, second: None
    adapters = {"ours": SimpleNamespace(__all__=list(functions), **functions)}

    release = call_sites.Release(tmp_path)
    calls = release.calls()
    assert {call.function for call in calls if call.op == "ours"} == {*functions, "absent"}
    assert gaps(calls, adapters) == {"ours.short", "ours.renamed", "ours.unpacked", "ours.absent"}
    assert release.unfollowed() == {("ours", "user.py:2")}
