"""What programs may rely on in the wheel. A line of surface.txt may gain optional arguments, and
must never go. tests/builds/surface_test.py does the same for the build.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import opkiln
from opkiln import _catalog, _requirements
from opkiln.cli import _bench, _main
from opkiln.nn import _quantizer, _saving
from opkiln.ops._activation import kernels
from opkiln.ops._quantize import api
from opkiln.transformers import Report, _registration

ROOT = Path(opkiln.__file__).parent
HERE = Path(__file__).parent
LISTED = set((HERE / "surface.txt").read_text().splitlines())
# Programs import these under the names that they have in flash-attn.
SUBMODULES = [
    "flash_attn.bert_padding",
    "flash_attn.flash_attn_interface",
    "flash_attn.layers.rotary",
]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def described(name, value):
    if not inspect.isclass(value):
        yield f"{name}{signature(value)}"
        return
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith("opkiln")]
    members = {member for kind in ours for member in vars(kind)}
    yield f"{name}{signature(value) if '__init__' in members else ''}"
    yield from (
        f"{name} is a torch {kind.__name__}"
        for kind in value.__mro__
        if kind.__module__.startswith("torch.")
    )
    for member in members:
        if not member.startswith("_") and callable(method := getattr(value, member)):
            yield f"{name}.{member}{signature(method)}"


def schemas():
    """Exported graphs name these ops. Importing the public packages has defined them all."""
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("opkiln::"):
            yield str(schema).replace("opkiln::", "torch.ops.opkiln.")


def names_in_transformers():
    """Programs and saved configs hold these as strings."""
    yield f"attn_implementation {_registration.NAME}"
    yield f"quant_method {_saving.METHOD}"
    options = inspect.signature(_quantizer.FP6Config).parameters.values()
    yield from (
        f"quantization_config {each.name}" for each in options if each.default != each.empty
    )
    yield from (f"patch's report has {each.name}" for each in dataclasses.fields(Report))


def surface():
    for package in [*opkiln.__all__, *SUBMODULES]:
        module = importlib.import_module(f"opkiln.{package}")
        for name in module.__all__:
            yield from described(f"opkiln.{package}.{name}", getattr(module, name))
    yield from schemas()
    yield from names_in_transformers()
    yield from (f"$OPKILN_ENABLE={name}" for name in _requirements.OPTIONAL_PARTS)
    yield from (f"activation {name}" for name in kernels.FUNCTIONS)
    yield from (f"quantized format {name}" for name in api._BITS)
    yield from (f"DeepSpeed's op {op.deepspeed_name}" for op in _catalog.OPS)
    yield from (f"opkiln {flag}" for flag in re.findall(r"opkiln (--\w+)", _main._USAGE))
    for command in _main._COMMANDS:
        flags = importlib.import_module(f"opkiln.cli._{command}").FLAGS
        yield from (f"opkiln {command} --{flag}" for flag in flags)
    yield from (f"opkiln bench --ops={name}" for name in _bench._BENCHMARKS)
    yield from (f"opkiln bench --workloads={name}" for name in _bench._WORKLOAD_NAMES)
    for path in [*ROOT.rglob("*.py"), *ROOT.parent.glob("*.p[ty]*")]:
        yield from (f"${name}" for name in re.findall(r"[\"'](OPKILN_\w+)[\"']", path.read_text()))


def test_nothing_has_gone():
    assert sorted(LISTED - set(surface())) == []


def test_nothing_is_public_by_accident():
    assert sorted(set(surface()) - LISTED) == []
    for module in [opkiln, *(getattr(opkiln, name) for name in opkiln.__all__)]:
        names = {name for name in vars(module) if not name.startswith("_")}
        submodules = {path.stem for path in Path(module.__file__).parent.iterdir()}
        assert names - submodules <= set(module.__all__)
    modules = [path.relative_to(ROOT).with_suffix("").parts for path in ROOT.rglob("*.py")]
    public = [".".join(parts) for parts in modules if not any(part[0] == "_" for part in parts)]
    assert sorted(public) == SUBMODULES


def extends(new, old):
    """Whether a line is an older one, with or without further optional arguments at its end."""
    (before, _, result), (after, _, new_result) = old.partition(" -> "), new.partition(" -> ")
    if new == old or not before.endswith(")") or result != new_result:
        return new == old
    added = after.removeprefix(before[:-1]).removesuffix(")")
    if not after.startswith(before[:-1]) or not (added.startswith(", ") or before.endswith("()")):
        return False
    # A default may be a tuple, whose commas divide no arguments.
    arguments = re.sub(r"\(.*?\)", "", added).removeprefix(", ").split(", ")
    return all("=" in each or each == "*" for each in arguments)


@pytest.mark.parametrize(
    ("new", "old", "expected"),
    [
        ("f(a, b=1, *, c=(1, 2))", "f(a, b=1)", True),
        ("f(a=1)", "f()", True),
        ("f(Tensor a, float b=0.) -> Tensor", "f(Tensor a) -> Tensor", True),
        ("f(a, b=10)", "f(a, b=1)", False),
        ("f(a, c=0, b=1)", "f(a, b=1)", False),
        ("f(a, *, b=1)", "f(a, b=1)", False),
        ("f(a, *, b)", "f(a)", False),
        ("f(Tensor a) -> (Tensor, Tensor)", "f(Tensor a) -> Tensor", False),
        ("$NAME_TOO", "$NAME", False),
    ],
)
def test_only_optional_arguments_extend_a_line(new, old, expected):
    assert extends(new, old) == expected


@pytest.mark.parametrize("release", ["0.1.0"])
def test_what_a_release_had_is_still_there(release):
    """surface.txt changes with the code, so it cannot show this."""
    released = (HERE / "saved" / release / "surface.txt").read_text().splitlines()
    today = set(surface())
    assert len(released) > 150
    assert [old for old in released if not any(extends(new, old) for new in today)] == []


def test_the_wheel_is_typed():
    assert (ROOT / "py.typed").is_file()
