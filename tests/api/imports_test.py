"""Imports run one way, those inside functions too. docs/architecture.md draws the layers."""

import ast
import graphlib
import re
from pathlib import Path

import opkiln
from tests.support import processes

ROOT = Path(opkiln.__file__).parent
# A package may import those in later rows. The modules beside `__init__.py` come last of all.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["bench", "selftest"],
    ["diagnosis"],
    ["deepspeed"],
    ["transformers"],
    ["flash_attn", "sdpa", "openfold"],
    ["nn", "optim"],
    ["offload", "_all_reduce", "_replacing"],
    ["ops", "_multi_tensor"],
    ["_core"],
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in SOURCES else node.module


GRAPH = {name: set(imported_by(path)) & SOURCES.keys() for name, path in SOURCES.items()}


def package_of(module):
    _, _, rest = module.partition(".")
    return rest.partition(".")[0]


def depth_of(module):
    return DEPTHS.get(package_of(module), len(LAYERS))


def test_every_package_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == DEPTHS.keys() - {"__main__"}


def test_a_package_imports_only_those_below_it():
    edges = [(module, other) for module, others in GRAPH.items() for other in others]
    assert ("opkiln.nn._norm", "opkiln.ops") in edges
    assert [
        (module, other)
        for module, other in edges
        if package_of(other) != package_of(module)
        and depth_of(other) <= min(depth_of(module), len(LAYERS) - 1)
    ] == []


def test_an_op_family_is_entered_only_through_its_init():
    families = {f"opkiln.ops.{path.parent.name}." for path in ROOT.glob("ops/*/__init__.py")}
    assert "opkiln.ops._norm." in families
    assert [
        (module, other)
        for family in families
        for module, others in GRAPH.items()
        for other in others
        if other.startswith(family) and not f"{module}.".startswith(family)
    ] == []


def test_the_hook_imports_no_adapter_until_an_op_is_called_for():
    """The hook runs while DeepSpeed is being imported, which must not pay for every op."""
    code = "import sys, opkiln.deepspeed; opkiln.deepspeed.enable(); print(*sys.modules)"
    loaded = processes.python(code).stdout.split()
    assert "opkiln.deepspeed._patches.injection" in loaded
    assert [name for name in loaded if name.startswith(("opkiln.deepspeed._ops", "torch"))] == []


def test_no_module_imports_itself_by_way_of_others():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(SOURCES)


def test_only_the_adapters_and_the_commands_import_deepspeed():
    importers = {
        package_of(name)
        for name, path in SOURCES.items()
        if any(each.partition(".")[0] == "deepspeed" for each in imported_by(path))
    }
    assert {"deepspeed"} <= importers <= {"deepspeed", "diagnosis", "bench"}


def test_outside_the_commands_only_the_seam_asks_torch_about_gpus():
    askers = {
        name
        for name, path in SOURCES.items()
        if depth_of(name) > DEPTHS["diagnosis"]
        and re.search(r"\.is_cuda\b|\btorch\.cuda\.", path.read_text())
    }
    assert askers == {"opkiln._placement"}
