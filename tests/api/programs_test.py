"""Programs that were written against 0.1.0 run unchanged, and get the results that it gave."""

import re
from pathlib import Path

import pytest
import torch
import torch.utils.cpp_extension

import opkiln.deepspeed
from tests.api import program

SAVED = Path(__file__).with_name("saved") / "0.1.0"
RESULTS = torch.load(SAVED / "results.pt", weights_only=True)
EXAMPLES = (SAVED / "examples.txt").read_text().split("----\n")
# As a share of a tensor's largest value. Sums may change their order, and codes may not change.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3}


def by_path(value, path=""):
    if isinstance(value, torch.Tensor):
        yield path, value.cpu()
        return
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield from by_path(each, f"{path}/{key}")


@pytest.mark.parametrize("part", program.PARTS, ids=lambda part: part.__name__)
def test_the_results_are_those_of_the_release(put, part):
    results, saved = dict(by_path(part(put))), dict(by_path(RESULTS[part.__name__]))
    assert results.keys() == saved.keys()
    for path, old in saved.items():
        error = TOLERANCES[old.dtype] * old.abs().max().item() if old.is_floating_point() else 0
        torch.testing.assert_close({path: results[path]}, {path: old}, rtol=0, atol=error)


@pytest.mark.launches_nothing
def test_mistakes_raise_what_they_raised(put):
    assert program.errors(put) == RESULTS["errors"]


def example(code):
    launches = re.search(r"(step|backward|generate)\(", code)
    page = code.partition("\n")[0].removeprefix("# ")
    return pytest.param(code, id=page, marks=[] if launches else pytest.mark.launches_nothing)


@pytest.mark.parametrize("code", [*map(example, EXAMPLES)])
def test_the_examples_of_its_manual_run_and_compile_nothing(gpu, monkeypatch, code):
    monkeypatch.setattr(torch.utils.cpp_extension, "load", None)
    opkiln.deepspeed.enable()  # As opkiln.pth does in an install.
    names = {}
    exec(code, names)
    if "step()" in code:
        for param in names["model"].parameters():
            assert names["optimizer"].state[param]["exp_avg"].any()
    if "generate(" in code:
        assert names["text"].shape == (1, 6)
