"""Pickles outlive the release that wrote them, so they may name only what is public."""

import inspect
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import opkiln
from opkiln import _placement, ops
from tests.api import pickled

EXAMPLES = pickled.examples()
SAVED = Path(__file__).with_name("saved")
PUBLIC_CLASSES = {
    f"opkiln.{package}.{name}": value
    for package in opkiln.__all__
    for name, value in vars(getattr(opkiln, package)).items()
    if inspect.isclass(value) and not name.startswith("_")
}


def opkiln_globals(value):
    """Returns the classes and functions of opkiln's that loading the value's pickle imports."""
    # torch.save uses protocol 2, in which one opcode carries both the module and the name.
    opcodes = pickletools.genops(pickle.dumps(value, protocol=2))
    names = {argument.replace(" ", ".") for code, argument, _ in opcodes if code.name == "GLOBAL"}
    return {name for name in names if name.startswith(("opkiln", "_opkiln"))}


def test_every_public_class_has_an_example():
    have_examples = {type(each) for each in EXAMPLES.values()}
    assert "opkiln.optim.Adam" in PUBLIC_CLASSES
    assert [name for name, kind in PUBLIC_CLASSES.items() if kind not in have_examples] == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_pickles_name_no_private_module(name):
    example = EXAMPLES[name]
    named = opkiln_globals(example)
    assert named
    assert named <= PUBLIC_CLASSES.keys()
    if hasattr(example, "state_dict"):  # A state dict must load where opkiln is not installed.
        assert opkiln_globals(example.state_dict()) == set()


def test_a_private_object_inside_a_public_one_is_seen():
    module = opkiln.nn.RMSNorm(4)
    module.cached = [_placement.Placement("rocm", 0, 0)]
    assert opkiln_globals(module) == {"opkiln.nn.RMSNorm", "opkiln._placement.Placement"}


def use(example):
    """Returns the tensors that one more step, forward pass or dequantization gives."""
    if isinstance(example, torch.optim.Optimizer):
        pickled.step(example, phase=2.0)
        params = [group["params"] for group in example.param_groups]
        return params, example.state_dict()["state"]
    if isinstance(example, torch.nn.Module):
        return example(pickled.values(3, pickled.FEATURES, phase=2.0))
    return ops.dequantize(example)


@pytest.mark.parametrize("release", ["0.1.0"])
def test_what_a_release_pickled_works_like_a_new_instance(release):
    saved, fresh = (
        torch.load(SAVED / release / "pickles.pt", weights_only=False),
        pickled.examples(),
    )
    assert len(saved) >= 11
    for name, example in saved.items():
        assert type(example) is type(fresh[name])
        torch.testing.assert_close(use(example), use(fresh[name]), msg=f"{name}: {{}}".format)
